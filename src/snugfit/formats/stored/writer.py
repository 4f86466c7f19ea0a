"""Writes a stored model: a file of weights for each block, and then the manifest and the small files."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from snugfit.formats.huggingface.writer import copy_companions
from snugfit.formats.stored.manifest import (
    FORMAT_VERSION,
    MANIFEST_FILE,
    Entry,
    Manifest,
    part_key,
    read_manifest,
    write_manifest,
)
from snugfit.hub.model_files import CONFIG_FILE, ModelFiles
from snugfit.io.atomic_write import AtomicWrite, atomic_write, require_vacant
from snugfit.io.safetensors import SafetensorsWriter, open_safetensors
from snugfit.io.text import write_json
from snugfit.modeling.source import Source
from snugfit.spec.anatomy import Anatomy, Param
from snugfit.spec.errors import InputError
from snugfit.spec.progress import Progress

Pieces = Callable[[Param], Iterable[tuple[str, Tensor]]]  # yields each part of a tensor in pieces, in order


def writing_store(
    output: Path, source: Source, settings: Mapping[str, Any], progress: Progress
) -> AbstractContextManager[AtomicWrite | None]:
    named = {"model": source.name, "revision": source.origin.revision()}
    job = {"format_version": FORMAT_VERSION, "source": named, "settings": dict(settings)}
    return atomic_write(output, job, partial(_is_finished, output, source, settings), progress)


def _is_finished(output: Path, source: Source, settings: Mapping[str, Any]) -> bool:
    """Whether `output` is this very model. Raises if it is something else that writing would destroy."""
    if not (output / MANIFEST_FILE).exists():
        require_vacant(output)
        return False
    manifest = read_manifest(output)
    if manifest.settings != settings or manifest.source.get("revision") not in [*revisions(source)]:
        raise InputError(
            f"{output} holds a model quantized from another source or with other settings. Name a new folder."
        )
    return True


def revisions(source: Source) -> Iterator[str]:
    """The revisions under which a manifest or the cache may have recorded the model's current files."""
    yield source.origin.revision()
    yield from source.earlier_revisions()


def unit_files(anatomy: Anatomy) -> dict[str, str]:
    return {unit: f"weights-{place:05}.safetensors" for place, unit in enumerate(anatomy.units)}


def write_file(path: Path, params: Sequence[Param], pieces: Pieces) -> list[Entry]:
    layouts = {part_key(param, part): layout for param in params for part, layout in param.layouts().items()}
    with SafetensorsWriter(path, layouts) as writer:
        for param in params:
            for part, piece in pieces(param):
                writer.append(part_key(param, part), piece)
        checksums = writer.finish()
    return [Entry(p, path.name, {part: checksums[part_key(p, part)] for part in p.layouts()}) for p in params]


def finished_entries(pending: AtomicWrite, filename: str) -> list[Entry] | None:
    note = pending.recall(filename)
    if note is None or not (pending.folder / filename).exists():
        return None
    return [Entry.from_dict(name, entry) for name, entry in note.items()]


def is_whole(pending: AtomicWrite, filename: str) -> bool:
    """Whether an earlier run finished that file, and it still has the values that it was given."""
    if (entries := finished_entries(pending, filename)) is None:
        return False
    try:
        found = {key: tensor.checksum() for key, tensor in open_safetensors(pending.folder / filename).items()}
    except InputError:
        return False
    return found == {entry.key(part): checksum for entry in entries for part, checksum in entry.checksums.items()}


def complete(folder: Path, origin: ModelFiles, manifest: Manifest, config: Mapping[str, Any]) -> None:
    """Writes the manifest, config and tokenizer files. `config` is that of `origin`, with any changes."""
    copy_companions(origin, folder)
    marker = {"quant_method": "snugfit", "format_version": FORMAT_VERSION, "dtype": manifest.settings["dtype"]}
    write_json(folder / CONFIG_FILE, marked := {**config, "quantization_config": marker})
    write_manifest(folder, replace(manifest, config=marked))
