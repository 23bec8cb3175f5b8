"""How good a probe is, and whether its explanations hold."""
