"""The packed layout and the solvers that fill it."""
