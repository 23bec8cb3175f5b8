"""Loading, editing and running models: the only code that knows TransformerLens's versions."""
