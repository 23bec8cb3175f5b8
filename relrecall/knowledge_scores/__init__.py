"""Which facts a model knows. The folder cannot be named `knowledge`, as it would hide `rr.knowledge`."""
