"""A passage against the model's memory."""
