"""Reading a model, wrapping it in TransformerLens, and keeping the two equal."""
