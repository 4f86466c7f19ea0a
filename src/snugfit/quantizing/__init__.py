"""Turns a checkpoint into a stored model: calibration, sensitivity and the block-by-block pipeline."""
