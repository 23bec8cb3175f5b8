"""Writing facts into an MLP's weights, and finding the layer that takes them."""
