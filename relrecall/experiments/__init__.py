"""`ask`: questions that can be read, changed and scored. The analyses that intervene are its clients."""
