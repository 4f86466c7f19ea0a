"""The standard streams of a process that may have been started without them, or may lose them."""

import os
import sys


def open_missing_streams() -> None:
    """Opens closed streams on /dev/null, or the next file opened would take their number and get their output."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: PTH123, SIM115 (it stays open)


def discard_output(descriptor: int) -> None:
    """Sends whatever is written there from now on to the null device."""
    null = os.open(os.devnull, os.O_WRONLY)
    os.dup2(null, descriptor)
    os.close(null)
