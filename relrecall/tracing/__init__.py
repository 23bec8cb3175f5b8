"""Causal tracing and the factual-consistency study."""
