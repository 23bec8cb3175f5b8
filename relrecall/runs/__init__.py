"""The cache, resumable work, memory guards, and jobs run here or on a cluster."""
