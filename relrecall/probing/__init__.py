"""Linear probes on attention contributions, and what explains their predictions."""
