"""From examples to stored activations, and the features made of them."""
