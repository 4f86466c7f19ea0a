"""Finds the device that a user names for quantizing."""

import re
from contextlib import suppress
from importlib import import_module

import torch

from snugfit.spec.errors import InputError, summarize

CPU = torch.device("cpu")


def open_device(name: str | torch.device | None) -> torch.device:
    """Starts the device's runtime, so that the host memory it takes is known before anything is planned."""
    text = str(name or "auto").strip().lower()
    if text in ("auto", "cpu"):
        return CPU
    if not re.fullmatch(r"[a-z]+(:\d{1,3})?", text):
        raise InputError(f"{text[:40]!r} is not one device. Name one such as cpu, cuda or npu:1.")
    if text.startswith("npu"):
        with suppress(ImportError):
            import_module("torch_npu")
    try:
        device = torch.device(text)
        probe = torch.ones(8, 8, device=device)
        (probe @ probe).cpu()
    except Exception as error:
        raise InputError(f"The device {text} cannot be used: {summarize(error)}") from error
    return probe.device
