"""Paths as users type them."""

import os
from pathlib import Path

from snugfit.spec.errors import InputError


def user_path(name: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises on an unknown user)


def output_path(name: str | os.PathLike[str]) -> Path:
    if not os.fspath(name):
        raise InputError("The output has no name.")
    return user_path(name).resolve()
