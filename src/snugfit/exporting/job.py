"""An export job, and the interface that each format's writer implements."""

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
    target: Target | None  # None for a dense checkpoint
    bits: int | None  # None keeps the model's precision
    base: QuantizedBase | None = None  # `manifest` is that of its folder, once that has been written
    mix: Target | None = None  # of llama.cpp's types
    method: str | None = None  # that solves those. None is the best that fits.

    @property
    def adapter(self) -> Adapter | None:
        return self.source.adapter

    @property
    def solves(self) -> bool:
        """Whether the mix must be quantized first, since the model does not hold it."""
        made_for = self.manifest.settings.get("target") if self.manifest else None
        return bool(self.mix and (self.adapter or made_for != self.mix.name))

    @cached_property
    def params(self) -> tuple[Param, ...]:
        """The params with their stored schemes. A dense one keeps its role, since the export may quantize it."""
        source, plain = self.source, self.source.anatomy.params
        if self.manifest is None:
            return plain
        stored = source.with_schemes_of(self.manifest.apply(source.unadapted.anatomy, source.name)).params
        return tuple(each if each.scheme else own for own, each in zip(plain, stored, strict=True))

    @cached_property
    def tokenizer_origin(self) -> ModelFiles:
        """The adapter's folder if its tokenizer differs from the model's, and else the model's."""
        own, other = self.source.origin, self.source.tokenizer_origin()
        if other == own:
            return own
        return own if _tokenizer_content(own) == _tokenizer_content(other) else other

    def keeps(self, param: Param, scheme: Scheme) -> bool:
        return keeps(param, scheme, bool(self.adapter and self.adapter.changes(param.name)))

    def identities(self) -> Iterator[dict[str, Any]]:
        """Jobs with the same identity write the same bytes. It is a digest, so that an export leaks no path.

        An export is recorded under the first, and the others name the same files in earlier ways.
        """
        source, target, other = self.source, self.target and self.target.name, self.tokenizer_origin
        adapter = self.adapter and fingerprint(self.adapter)
        base = [self.base.job.settings] if self.base else []
        base += [{"type": self.mix.name, "method": self.method}] if self.mix else []
        for revision in revisions(source):
            inputs = source.name, revision, revision if other == source.origin else other.revision(), adapter
            digest = hashlib.sha256(json.dumps([*inputs, target, self.bits, source.anatomy.dtype, *base]).encode())
            yield {"format_version": RECORD_VERSION, "job": digest.hexdigest()[:32]}


def _tokenizer_content(origin: ModelFiles) -> dict[str, object]:
    files = {str(path.relative_to(origin.folder)): path for path in origin.tokenizer_files()}
    return {name: (read_json if name == TOKENIZER_CONFIG else file_checksum)(path) for name, path in files.items()}


@dataclass(frozen=True)
class Step:
    """A resumable unit of work that writes to one file."""

    write: Callable[[], None]
    path: Path
    span: slice = field(default_factory=lambda: slice(None))  # the bytes of the file that it writes

    def checksum(self) -> str | None:
        """The checksum of the span as it is on disk, or None if the file is missing."""
        if not self.path.is_file():
            return None
        start, stop, _ = self.span.indices((file := OpenFile(self.path)).size)
        return FileTensor(file, start, (max(stop - start, 0),), "uint8").checksum()


class Writer(Protocol):
    """Writes one format. Its constructor refuses what the format cannot hold, before any weights are fetched."""

    notes: list[str]

    @property
    def nbytes(self) -> int:
        """The size of the weights that it will write."""

    def steps(self, pending: AtomicWrite, weights: Weights) -> Sequence[Step]:
        """A resumed export skips the steps that are done, and repeats the interrupted one."""

    def commit(self, pending: AtomicWrite, record: dict[str, Any]) -> None:
        """Puts the result in place, with the `record` of how it was made, to which it adds checksums."""
