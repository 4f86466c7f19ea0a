"""What to export, and what a format must do about it."""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from snugfit.exporting.merged_weights import Weights, keeps
from snugfit.formats.peft.adapter import fingerprint
from snugfit.formats.stored.manifest import Manifest
from snugfit.formats.stored.writer import revisions
from snugfit.hub.model_files import TOKENIZER_CONFIG, ModelFiles
from snugfit.io.atomic_write import AtomicWrite
from snugfit.io.tensors import FileTensor, OpenFile, file_checksum
from snugfit.io.text import read_json
from snugfit.modeling.source import Source
from snugfit.quantizing import job as quantizing
from snugfit.spec.anatomy import Param
from snugfit.spec.options import Options
from snugfit.spec.scheme import Scheme
from snugfit.spec.targets import Target
from snugfit.spec.tuning import Adapter

RECORD_VERSION = 1


@dataclass(frozen=True)
class QuantizedBase:
    """The quantized model that an adapter learned on, which is made in the cache if it is not there."""

    job: quantizing.Job
    folder: Path
    fit: Options


@dataclass(frozen=True)
class Job:
    source: Source
    manifest: Manifest | None  # if snugfit stored it
    adapter: Adapter | None
    target: Target | None  # None for a dense checkpoint
    bits: int | None  # None keeps the precision that there is
    base: QuantizedBase | None = None  # `manifest` is that of its folder, once that has been written

    @cached_property
    def params(self) -> tuple[Param, ...]:
        """With the schemes that are stored. One that was left dense keeps its role, since it may yet be quantized."""
        plain = self.source.anatomy.params
        stored = self.manifest.apply(self.source.anatomy, self.source.name).params if self.manifest else plain
        return tuple(each if each.scheme else own for own, each in zip(plain, stored, strict=True))

    @cached_property
    def tokenizer_origin(self) -> ModelFiles:
        """The adapter's folder only if its tokenizer is not a mere copy."""
        own, other = self.source.origin, self.source.tokenizer_origin(self.adapter)
        if other == own:
            return own
        return own if _tokenizer_content(own) == _tokenizer_content(other) else other

    def keeps(self, param: Param, scheme: Scheme) -> bool:
        return keeps(param, scheme, bool(self.adapter and param.name in self.adapter.layers))

    def identities(self) -> Iterator[dict[str, Any]]:
        """Two jobs with the same one write the same bytes. It is a digest, since it goes where the model goes.

        An export is recorded under the first, and the others name the same files in earlier ways.
        """
        source, target, other = self.source, self.target and self.target.name, self.tokenizer_origin
        adapter = self.adapter and fingerprint(self.adapter)
        base = [self.base.job.settings] if self.base else []
        for revision in revisions(source):
            inputs = source.name, revision, revision if other == source.origin else other.revision(), adapter
            digest = hashlib.sha256(json.dumps([*inputs, target, self.bits, source.anatomy.dtype, *base]).encode())
            yield {"format_version": RECORD_VERSION, "job": digest.hexdigest()[:32]}


def _tokenizer_content(origin: ModelFiles) -> dict[str, object]:
    files = {str(path.relative_to(origin.folder)): path for path in origin.tokenizer_files()}
    return {name: (read_json if name == TOKENIZER_CONFIG else file_checksum)(path) for name, path in files.items()}


@dataclass(frozen=True)
class Step:
    """Work that leaves its result in one file."""

    write: Callable[[], None]
    path: Path
    span: slice = field(default_factory=lambda: slice(None))  # the bytes of the file that it writes

    def checksum(self) -> str | None:
        """Of what is there now."""
        if not self.path.is_file():
            return None
        start, stop, _ = self.span.indices((file := OpenFile(self.path)).size)
        return FileTensor(file, start, (max(stop - start, 0),), "uint8").checksum()


class Writer(Protocol):
    """One format's part. Making one refuses what the format cannot hold, before any weights are fetched."""

    notes: list[str]

    @property
    def nbytes(self) -> int:
        """Of the weights."""

    def steps(self, pending: AtomicWrite, weights: Weights) -> Sequence[Step]:
        """A later run may skip those that are done, and repeat the next."""

    def commit(self, pending: AtomicWrite, record: dict[str, Any]) -> None:
        """Puts the result in place, with the `record` of how it was made, to which it adds checksums."""
