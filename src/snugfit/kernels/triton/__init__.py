"""Triton kernels for GPUs. Import the modules here only where Triton is installed."""
