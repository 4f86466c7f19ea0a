"""Digests of files of weights, which may be too large to read at every start."""

import hashlib
import json
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path

from snugfit.io.text import read_json, write_json
from snugfit.spec.errors import InputError
from snugfit.spec.sizes import MIB

REMEMBERED_FROM_BYTES = 16 * MIB  # a smaller file is simply read again


def digest_of(content: object) -> str:
    """The SHA-256 of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def sha256_of(path: Path) -> str:
    """A file's SHA-256, as the Hub lists it. That of a large file is cached until the file changes."""
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        stamp = [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
        note = user_cache_path("snugfit") / "digests" / f"{digest_of(str(path.resolve()))[:32]}.json"
        with suppress(InputError, OSError, KeyError):
            if (known := read_json(note))["stamp"] == stamp:
                return str(known["sha256"])
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if status.st_size >= REMEMBERED_FROM_BYTES:
        with suppress(OSError):
            note.parent.mkdir(parents=True, exist_ok=True)
            write_json(note, {"stamp": stamp, "sha256": digest})
    return digest


def sampled_digest(paths: Iterable[Path]) -> str:
    """A digest of 64 pages spread evenly over each file."""
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            for start in range(0, size, size // 64 + 1):
                digest.update(os.pread(file.fileno(), 4096, start))
    return digest.hexdigest()[:40]
