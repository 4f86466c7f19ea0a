"""Imports a device's torch extension, such as a vendor's package, which may be installed but broken."""

import sys
from functools import cache
from importlib import import_module


@cache
def import_failure(package: str) -> Exception | None:
    """Imports `package`. If that fails it looks absent from then on, so that no other library trips over it."""
    try:
        import_module(package)
    except Exception as error:
        sys.modules[package] = None  # type: ignore[assignment]
        return error
    return None
