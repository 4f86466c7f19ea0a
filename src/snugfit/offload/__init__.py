"""Weights that stay on disk while the model runs."""
