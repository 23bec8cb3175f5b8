"""One model's weights and one pass through them. Only this package knows TransformerLens's versions."""
