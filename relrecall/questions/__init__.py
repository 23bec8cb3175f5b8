"""Questions: how prompts and facts are put to a model, and how their answers are read."""
