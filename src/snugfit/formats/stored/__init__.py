"""snugfit's own format for quantized models, and the model cache. See docs/format.md."""
