"""Running many paths in few passes. It knows no analysis."""
