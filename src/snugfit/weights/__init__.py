"""A tensor subclass for packed or offloaded weights, the matrices behind it, and LoRA."""
