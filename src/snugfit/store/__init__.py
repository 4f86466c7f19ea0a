"""The folder format of a quantized model, and the cache of such folders."""
