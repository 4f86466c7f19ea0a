"""What to export, and what a format must do about it."""

import filecmp
import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from snugfit.exporting.weights import Weights, keeps
from snugfit.files.draft import Draft
from snugfit.hf.hub import Origin
from snugfit.hf.source import Source
from snugfit.spec.anatomy import Param
from snugfit.spec.scheme import Scheme
from snugfit.spec.targets import Target
from snugfit.spec.tuning import Adapter
from snugfit.store.adapter import fingerprint
from snugfit.store.manifest import Manifest

RECORD_VERSION = 1


@dataclass(frozen=True)
class Job:
    source: Source
    manifest: Manifest | None  # if snugfit stored it
    adapter: Adapter | None
    target: Target | None  # None for a dense checkpoint
    bits: int | None  # None keeps the precision that there is

    @cached_property
    def params(self) -> tuple[Param, ...]:
        """With the schemes that are stored. One that was left dense keeps its role, since it may yet be quantized."""
        plain = self.source.anatomy.params
        stored = self.manifest.apply(self.source.anatomy, self.source.name).params if self.manifest else plain
        return tuple(each if each.scheme else own for own, each in zip(plain, stored, strict=True))

    @cached_property
    def tokenizer_origin(self) -> Origin:
        """The adapter's folder only if its tokenizer is not a mere copy."""
        own, other = self.source.origin, self.source.tokenizer_origin(self.adapter)
        if other == own:
            return own
        names = {str(path.relative_to(each.folder)) for each in (own, other) for path in each.tokenizer_files()}
        return own if len(filecmp.cmpfiles(own.folder, other.folder, names, shallow=False)[0]) == len(names) else other

    def keeps(self, param: Param, scheme: Scheme) -> bool:
        return keeps(param, scheme, bool(self.adapter and param.name in self.adapter.layers))

    def identity(self) -> dict[str, Any]:
        """Two jobs with the same one write the same bytes. It is a digest, since it goes where the model goes."""
        source, target = self.source, self.target and self.target.name
        revisions = source.origin.revision(), self.tokenizer_origin.revision()
        inputs = source.name, *revisions, self.adapter and fingerprint(self.adapter)
        digest = hashlib.sha256(json.dumps([*inputs, target, self.bits, source.anatomy.dtype]).encode()).hexdigest()
        return {"format_version": RECORD_VERSION, "job": digest[:32]}


class Writer(Protocol):
    """One format's part. Making one refuses what the format cannot hold, before any weights are fetched."""

    notes: list[str]

    @property
    def nbytes(self) -> int:
        """Of the weights."""

    def steps(self, draft: Draft, weights: Weights) -> Sequence[Callable[[], None]]:
        """Each leaves its work on the disk. A later run may skip those that are done, and repeat the next."""

    def commit(self, draft: Draft, record: dict[str, Any]) -> None:
        """Puts the result in place, with the `record` of how it was made, to which it adds checksums."""

    def is_intact(self, output: Path, record: dict[str, Any]) -> bool:
        """Whether what an earlier run put there still matches its checksums."""
