"""Where a model holds a relation, apart from any one subject."""
