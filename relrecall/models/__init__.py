"""The public `Model`: loading it, and its verbs."""
