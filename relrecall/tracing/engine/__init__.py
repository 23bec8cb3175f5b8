"""Computing a trace: the plain path that defines it, and the fast one that equals it."""
