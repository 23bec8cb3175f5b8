"""Loading models and tokenising: the only code that knows TransformerLens's versions."""
