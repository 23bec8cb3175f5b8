"""A logit as the sum of its parts."""
