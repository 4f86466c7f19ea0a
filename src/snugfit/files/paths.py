"""Paths as users type them."""

import os
from pathlib import Path


def user_path(name: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises on an unknown user)
