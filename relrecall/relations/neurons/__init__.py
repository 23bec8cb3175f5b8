"""The neurons that serve one relation (after Liu et al. 2025)."""
