"""The host's memory: what there is, and control of it."""
