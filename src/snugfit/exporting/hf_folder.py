"""Folders for transformers: dense, or with the linear layers in compressed-tensors' forms."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from snugfit.data.chat_template import tokenizer_stops
from snugfit.exporting.compressed_tensors import Compression
from snugfit.exporting.job import Job, Step
from snugfit.exporting.merged_weights import Weights
from snugfit.formats.huggingface.naming import Part, published_names
from snugfit.formats.huggingface.writer import (
    Bundle,
    copy_companions,
    dense_bundle,
    into_shards,
    replace_tokenizer,
    write_description,
    write_shard,
)
from snugfit.formats.stored.integrity import verify_files, write_checks
from snugfit.hub.model_files import ModelFiles
from snugfit.io.atomic_write import AtomicWrite, require_vacant
from snugfit.io.tensors import file_checksum
from snugfit.io.text import read_json, write_json
from snugfit.modeling.generation_config import write_generation_config
from snugfit.spec.anatomy import Param

RECORD_FILE = "snugfit-export.json"


def read_record(output: Path) -> dict[str, Any] | None:
    """The record of the export at `output`, or None if nothing is there. Raises if something else is."""
    if (output / RECORD_FILE).is_file():
        return read_json(output / RECORD_FILE)
    require_vacant(output)
    return None


def is_intact(output: Path, record: dict[str, Any]) -> bool:
    """Whether the weights match the record. Raises if one of the small files is damaged."""
    verify_files(ModelFiles.local(output))
    found = {path.name: file_checksum(path) for path in output.glob("model*.safetensors")}
    return record.get("checksums") == found


class CheckpointWriter:
    def __init__(self, job: Job) -> None:
        self._job, self._model = job, job.source.skeleton()
        self._names = published_names(self._model, job.params)
        self._compression = job.target and Compression(job, job.target, self._model, self._names)
        self.notes = self._compression.notes if self._compression else []
        bundles = [self._bundle(param, part) for param in job.params for part in self._names[param.name]]
        self._shards, self.nbytes = into_shards(bundles), sum(bundle.nbytes for bundle in bundles)

    def steps(self, pending: AtomicWrite, weights: Weights) -> Sequence[Step]:
        self._weights = weights
        paths = {pending.folder / name: bundles for name, bundles in self._shards.items()}
        return [Step(partial(write_shard, path, bundles), path) for path, bundles in paths.items()]

    def commit(self, pending: AtomicWrite, record: dict[str, Any]) -> None:
        job, source, folder = self._job, self._job.source, pending.folder
        copy_companions(source.origin, folder)
        stops = []
        if job.tokenizer_origin != source.origin:  # its stop token may be a new one
            replace_tokenizer(folder, source.origin, job.tokenizer_origin)
            stops = tokenizer_stops(tokenizer) if (tokenizer := source.tokenizer()) is not None else []
        write_generation_config(folder, source.origin, job.adapter, stops)
        settings = self._compression.settings() if self._compression else None
        write_description(folder, self._shards, source.origin, self._model, source.anatomy.dtype, settings)
        write_checks(folder)
        checksums = {name: file_checksum(folder / name) for name in self._shards}
        write_json(folder / RECORD_FILE, record | {"checksums": checksums})
        pending.commit()

    def _bundle(self, param: Param, part: Part) -> Bundle:
        if self._compression and param.name in self._compression.matrices:
            return self._compression.bundle(param, part, lambda *where: self._weights.grids(*where))
        return dense_bundle(param, part, lambda *where: self._weights.dense(*where))
