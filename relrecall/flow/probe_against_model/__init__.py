"""The heads that a probe reads, against those that the model uses."""
