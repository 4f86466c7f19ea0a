"""Paths as users type them."""

import os
import re
from pathlib import Path

from snugfit.spec.errors import InputError


def user_path(name: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises on an unknown user)


def output_path(name: str | os.PathLike[str], gguf: bool = False) -> Path:
    """The absolute path of an output folder, or with `gguf` of an output file."""
    if not (text := os.fspath(name)):
        raise InputError("The output has no name.")
    if gguf and text.endswith(os.sep):
        raise InputError(f"{text} names a folder, and GGUF is one file. Name that, as in {text}model.gguf.")
    if not gguf and text.lower().endswith(".gguf"):
        raise InputError(f"This writes a folder, not {text}. `snugfit export --format gguf` writes a GGUF file.")
    return user_path(name).resolve()


def shareable_name(name: str) -> str:
    """A model's name without the user's folders. A path keeps a leading dot, so that it cannot pass for a Hub id."""
    if not name.startswith((os.sep, "~")):
        return name
    if cached := re.search(r"/models--([^/]+)/snapshots/[^/]+/?$", name):  # in the Hub's cache
        return cached[1].replace("--", "/")
    return f"./{Path(name).name}"
