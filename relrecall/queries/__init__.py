"""A prompt with its subject and target, its corruption, and the one way to score a target."""
