"""transformers models without their weights: skeletons, dry runs, tokenizers and the KV cache."""
