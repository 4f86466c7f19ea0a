"""Stand-ins for a model's weight tensors."""
