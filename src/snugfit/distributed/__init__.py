"""Several ranks: starting and watching them, and tensor, pipeline and data parallelism."""
