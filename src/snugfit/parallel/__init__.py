"""Several ranks: starting them, keeping them in step, and the ways that a model is spread over them."""
