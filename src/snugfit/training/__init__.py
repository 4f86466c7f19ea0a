"""Fine-tuning: data as tokens, trained tensors and their optimizer, the loop, and its checkpoints."""
