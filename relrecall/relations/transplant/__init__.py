"""Moving a relation from one prompt into another (after Wang et al. 2024)."""
