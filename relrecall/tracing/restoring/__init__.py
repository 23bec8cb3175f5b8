"""Restoring clean states in corrupted runs: the plain path that defines it, and the fast ones that equal it."""
