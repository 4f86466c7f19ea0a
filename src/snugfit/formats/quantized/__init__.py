"""Checkpoints that other tools have quantized: their codes and scales, read a run of rows at a time."""
