"""The cache, saved results, and running jobs here or on a cluster."""
