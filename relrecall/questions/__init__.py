"""Posing questions to a model, and running many of them in few passes."""
