"""Hooks into other libraries: transformers' `from_pretrained`."""
