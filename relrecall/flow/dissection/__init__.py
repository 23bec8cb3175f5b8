"""Every way of following a fact, as one story."""
