"""One forward pass: its tokens, patches and arithmetic, and the invariants that it must keep."""
