"""Datasets: rows, examples, chat templates and loss masks."""
