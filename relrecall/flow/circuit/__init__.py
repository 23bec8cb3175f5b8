"""The heads that extract a relation's answers."""
