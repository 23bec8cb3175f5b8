"""Linear relational embeddings (Hernandez et al. 2024): a relation as one affine map."""
