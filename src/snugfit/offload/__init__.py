"""Where weights are while the model runs: on an accelerator, in pinned memory or on disk."""
