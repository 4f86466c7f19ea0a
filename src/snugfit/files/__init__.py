"""Tensor files, read and written by byte range so that nothing is mapped into memory."""
