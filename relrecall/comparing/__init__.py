"""Paired comparisons of results, and of a model before and after an edit to its weights."""
