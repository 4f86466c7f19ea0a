"""Matmul kernels for quantized (packed) weights."""
