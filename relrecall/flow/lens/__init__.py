"""The logit lens, at the last token and at every token."""
