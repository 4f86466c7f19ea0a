"""Model runners: forward passes over a batch of tokens, natively or through transformers."""
