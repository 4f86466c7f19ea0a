"""The compiled CPU kernel: C++ in csrc/, and the Python that checks its arguments."""
