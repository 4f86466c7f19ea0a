"""`quantize` and `eval` from start to finish."""
