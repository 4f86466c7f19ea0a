"""Folders for transformers: dense, or with the linear layers in compressed-tensors' forms."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from snugfit.exporting.compressed import Compression
from snugfit.exporting.job import Job
from snugfit.exporting.weights import Weights
from snugfit.files.draft import Draft, require_vacant
from snugfit.files.tensors import file_checksum
from snugfit.files.text import read_json, write_json
from snugfit.hf.generate import adopt_generation_config, stop_tokens
from snugfit.hf.naming import Part, published_names
from snugfit.hf.saving import (
    Bundle,
    copy_companions,
    dense_bundle,
    into_shards,
    replace_tokenizer,
    write_description,
    write_shard,
)
from snugfit.spec.anatomy import Param

RECORD_FILE = "snugfit-export.json"


def read_record(output: Path) -> dict[str, Any] | None:
    """Of the export that is there, or None if there is nothing. Raises if it is something else."""
    if (output / RECORD_FILE).is_file():
        return read_json(output / RECORD_FILE)
    require_vacant(output)
    return None


class CheckpointWriter:
    def __init__(self, job: Job) -> None:
        self._job, self._model = job, job.source.skeleton()
        self._names = published_names(self._model, job.params)
        self._compression = job.target and Compression(job, job.target, self._model, self._names)
        self.notes = self._compression.notes if self._compression else []
        bundles = [self._bundle(param, part) for param in job.params for part in self._names[param.name]]
        self._shards, self.nbytes = into_shards(bundles), sum(bundle.nbytes for bundle in bundles)

    def steps(self, draft: Draft, weights: Weights) -> Sequence[Callable[[], None]]:
        self._weights = weights
        return [partial(write_shard, draft.folder / name, bundles) for name, bundles in self._shards.items()]

    def commit(self, draft: Draft, record: dict[str, Any]) -> None:
        source, settings = self._job.source, self._compression.settings() if self._compression else None
        copy_companions(source.origin, draft.folder)
        if self._job.tokenizer_origin != source.origin:
            self._take_adapters_tokenizer(draft.folder)
        write_description(draft.folder, self._shards, source.origin, self._model, source.anatomy.dtype, settings)
        write_json(draft.folder / RECORD_FILE, record | {"checksums": self._checksums(draft.folder)})
        draft.commit()

    def is_intact(self, output: Path, record: dict[str, Any]) -> bool:
        return record.get("checksums") == self._checksums(output)

    def _checksums(self, folder: Path) -> dict[str, str]:
        """Of the weights. People edit the other files on purpose."""
        return {name: file_checksum(folder / name) for name in self._shards if (folder / name).is_file()}

    def _take_adapters_tokenizer(self, folder: Path) -> None:
        """Its stop token may be a new one."""
        job, path = self._job, folder / "generation_config.json"
        replace_tokenizer(folder, job.source.origin, job.tokenizer_origin)
        adopt_generation_config(self._model, path if path.exists() else None)
        if (tokenizer := job.source.tokenizer(job.adapter)) is not None:
            stops = stop_tokens(self._model, tokenizer)
            write_json(path, (read_json(path) if path.exists() else {}) | {"eos_token_id": stops or None})

    def _bundle(self, param: Param, part: Part) -> Bundle:
        if self._compression and param.name in self._compression.matrices:
            return self._compression.bundle(param, part, lambda *where: self._weights.grids(*where))
        return dense_bundle(param, part, lambda *where: self._weights.dense(*where))
