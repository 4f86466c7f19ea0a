"""Writes one GGUF file. The gguf library writes its header, and the tensors follow a few rows at a time."""

import json
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType
from torch import Tensor

from snugfit.data.chat_template import tokenizer_stops
from snugfit.exporting.gguf_blocks import AFFINE_FORMS, BLOCK_COLS, FORMS, encode
from snugfit.exporting.job import Job, Step
from snugfit.exporting.merged_weights import Form, Weights
from snugfit.formats.gguf.families import Architecture
from snugfit.formats.gguf.vocabulary import Vocabulary
from snugfit.io.atomic_write import AtomicWrite
from snugfit.io.tensors import file_checksum, raw_bytes
from snugfit.modeling.generation_config import adopt_generation_config, stop_strings, stop_tokens
from snugfit.planner.bit_allocation import OUTER_BITS
from snugfit.spec.anatomy import Param
from snugfit.spec.errors import InputError
from snugfit.spec.gguf_types import mixed_types
from snugfit.spec.sizes import MIB, round_up
from snugfit.system.host import release_memory

FILENAME = "model.gguf"
STEP_BYTES = 256 * MIB  # the most that a killed run loses, beyond one tensor
# The record is known only at the end, so it gets a key of fixed length, first in the file.
RECORD_KEY, RECORD_BYTES = "snugfit.export", 8192
_DENSE = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}


@dataclass(frozen=True)
class _Tensor:
    name: str
    param: Param  # with the dtype to write, if it has no form
    form: Form | None
    rows: range  # of each matrix in it; empty for a vector

    @property
    def kind(self) -> GGMLQuantizationType:
        return GGMLQuantizationType[self.form.name if self.form else _DENSE[self.param.dtype]]

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.param.shape[:-2], len(self.rows), self.param.cols) if self.rows else self.param.shape

    @property
    def nbytes(self) -> int:
        return prod(gguf.quant_shape_to_byte_shape(self.shape, self.kind))

    @property
    def room(self) -> int:
        return round_up(self.nbytes, gguf.GGUF_DEFAULT_ALIGNMENT)


def read_record(output: Path) -> dict[str, Any] | None:
    """The record of the export at `output`, or None if nothing is there. Raises if something else is."""
    if not output.exists():
        return None
    if output.is_file():
        with suppress(OSError, ValueError, TypeError), output.open("rb") as file:
            file.seek(_record_offset(file.read(1024)))
            return dict(json.loads(file.read(RECORD_BYTES)))
    raise InputError(f"{output} already exists. Name a new file, such as {output.stem}-2.gguf.")


def is_intact(output: Path, record: dict[str, Any]) -> bool:
    return record.get("checksum") == _checksum(output)


def _record_offset(start: bytes) -> int:
    return start.index(RECORD_KEY.encode()) + len(RECORD_KEY) + 12  # past its type and its length


def _write_record(path: Path, text: bytes) -> None:
    assert len(text) <= RECORD_BYTES, "there are only so many kinds of change"
    with path.open("r+b") as file:
        file.seek(_record_offset(file.read(1024)))
        file.write(text.ljust(RECORD_BYTES))


def _checksum(path: Path) -> str:
    """The checksum of everything after the record."""
    with path.open("rb") as file:
        start = _record_offset(file.read(1024)) + RECORD_BYTES
    return file_checksum(path, min(start, path.stat().st_size))


class GgufWriter:
    def __init__(self, job: Job) -> None:
        self._job, source = job, job.source
        self._architecture = Architecture(source)
        self._names = gguf.get_tensor_name_map(self._architecture.family.arch, self._architecture.layers)
        self._kinds = mixed_types(job.mix.name, source.anatomy) if job.mix else {}
        self._tensors = [tensor for param in job.params for tensor in self._place(param)]
        self.nbytes = sum(tensor.room for tensor in self._tensors)
        if (tokenizer := source.tokenizer(job.adapter)) is None:
            raise InputError(f"{source.name} has no tokenizer, which a GGUF file must hold.")
        model = source.skeleton()
        adopt_generation_config(model, source.origin, job.adapter)
        self._generation = model.generation_config
        self._vocabulary = Vocabulary(tokenizer, stop_tokens(model, tokenizer_stops(tokenizer)), source)
        self.notes = self._architecture.notes + self._vocabulary.notes
        if strings := stop_strings(model):
            self.notes.append(f"GGUF cannot hold stop strings, so pass them to llama.cpp yourself: {strings!r:.200}.")

    def steps(self, pending: AtomicWrite, weights: Weights) -> Sequence[Step]:
        path, groups, held = pending.folder / FILENAME, list[list[_Tensor]](), STEP_BYTES
        with suppress(FileNotFoundError, ValueError):
            _write_record(path, b"")  # one that was written just before a kill would fail the header's checksum
        for tensor in self._tensors:
            if held >= STEP_BYTES:
                groups, held = [*groups, []], 0
            groups[-1].append(tensor)
            held += tensor.room
        tails = [sum(tensor.room for group in groups[index:] for tensor in group) for index in range(len(groups))]
        steps = [Step(partial(self._write_header, path), path, slice(-self.nbytes))]
        for group, tail, rest in zip(groups, tails, [*tails[1:], 0], strict=True):
            steps.append(
                Step(partial(self._write_tensors, path, weights, group, tail), path, slice(-tail, -rest or None))
            )
        return steps

    def commit(self, pending: AtomicWrite, record: dict[str, Any]) -> None:
        text = json.dumps(record | {"checksum": _checksum(pending.folder / FILENAME)}).encode()
        _write_record(pending.folder / FILENAME, text)
        pending.commit(FILENAME)

    def _place(self, param: Param) -> list[_Tensor]:
        rows = range(param.rows if len(param.shape) > 1 else 0)
        pieces = {param.name: rows}
        if param.experts:  # by the names of Qwen's, which llama.cpp knows for every family
            stem, half = param.name.rpartition(".")[0], len(rows) // 2
            joined = {f"{stem}.gate_proj.weight": rows[:half], f"{stem}.up_proj.weight": rows[half:]}
            pieces = joined if param.name.endswith("gate_up_proj") else {f"{param.name}.weight": rows}
        written = param if param.is_matrix else replace(param, dtype="float32")
        tensors = []
        for name, own in pieces.items():
            if (known := self._names.get_name(name, try_suffixes=(".weight", ".bias"))) is None:
                raise InputError(f"llama.cpp has no place for {param.name} of {self._job.source.name}.")
            tensors.append(_Tensor(known, written, self._form(param), own))
        return tensors

    def _form(self, param: Param) -> Form | None:
        """Picks the smallest GGUF type that keeps the codes, or else the most precise. `job.bits` fixes the width."""
        if self._job.mix:
            return FORMS[self._kinds[param.name]] if param.name in self._kinds else None
        bits = self._job.bits
        if not param.is_matrix or param.cols % BLOCK_COLS or not (bits or param.scheme):
            return None
        bits = bits and (OUTER_BITS if param.role == "head" else bits)
        forms = [form for form in AFFINE_FORMS if bits in (None, form.scheme.bits)]
        return next((form for form in forms if self._job.keeps(param, form.scheme)), forms[0 if bits else -1])

    def _write_header(self, path: Path) -> None:
        """Writes the header, and extends the file to its full length."""
        factors = self._architecture.frequency_factors
        writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[self._architecture.family.arch])
        writer.add_string(RECORD_KEY, " " * RECORD_BYTES)
        self._describe(writer)
        if factors is not None:
            writer.add_tensor_info("rope_freqs.weight", factors.shape, np.dtype("float32"), factors.nbytes)
        for tensor in self._tensors:
            writer.add_tensor_info(tensor.name, tensor.shape, np.dtype("float32"), tensor.nbytes, tensor.kind)
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
        finally:
            writer.close()
        with path.open("r+b") as file:
            start = file.seek(round_up(path.stat().st_size, gguf.GGUF_DEFAULT_ALIGNMENT))
            start += 0 if factors is None else round_up(file.write(raw_bytes(factors)), gguf.GGUF_DEFAULT_ALIGNMENT)
            file.truncate(start + self.nbytes)
            os.fsync(file.fileno())
        del writer
        release_memory(collect=True)

    def _describe(self, writer: gguf.GGUFWriter) -> None:
        job, counts = self._job, Counter[str]()
        for tensor in self._tensors:
            counts[tensor.kind.name] += prod(tensor.shape) * (tensor.param.role == "linear")
        usual = job.mix.name if job.mix else counts.most_common(1)[0][0]
        writer.add_name(Path(str(job.manifest.source.get("model")) if job.manifest else job.source.name).name)
        writer.add_file_type(gguf.LlamaFileType["ALL_F32" if usual == "F32" else f"MOSTLY_{usual}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        self._describe_sampling(writer)
        self._architecture.describe(writer)
        self._vocabulary.describe(writer)

    def _describe_sampling(self, writer: gguf.GGUFWriter) -> None:
        """Writes every sampling value, since llama.cpp would use its own default for an absent key."""
        config = self._generation
        writer.add_sampling_temp(float(config.temperature or 1) if config.do_sample else 0.0)
        writer.add_sampling_top_k(config.top_k or 0)
        writer.add_sampling_top_p(float(config.top_p or 1))
        writer.add_sampling_min_p(float(config.min_p or 0))
        writer.add_sampling_penalty_repeat(penalty := float(config.repetition_penalty or 1))
        if penalty != 1 and (context := self._job.source.anatomy.max_context):
            writer.add_sampling_penalty_last_n(context)  # transformers looks at the whole sequence

    def _write_tensors(self, path: Path, weights: Weights, tensors: list[_Tensor], tail_bytes: int) -> None:
        """The first tensor starts `tail_bytes` before the end of the file."""
        with path.open("r+b") as file:
            start = file.seek(-tail_bytes, os.SEEK_END)
            for tensor in tensors:
                for piece in map(Tensor.contiguous, self._pieces(tensor, weights)):
                    file.write(raw_bytes(piece))
                assert file.tell() == start + tensor.nbytes
                start = file.seek(start + tensor.room)
            file.flush()
            os.fsync(file.fileno())

    def _pieces(self, tensor: _Tensor, weights: Weights) -> Iterator[Tensor]:
        param, form, family = tensor.param, tensor.form, self._architecture.family
        paired = family.paired_rotation and tensor.name.split(".")[-2] in ("attn_q", "attn_k")
        head_size = self._architecture.head_size if paired else 1
        runs: Iterator[Tensor]
        for expert in param.each_expert():
            if form:
                runs = (
                    encode(grid, form.scheme) for grid in weights.grids(param, expert, tensor.rows, form, head_size)
                )
            else:
                runs = weights.dense(param, expert, tensor.rows, head_size)
            for run in runs:
                if paired:
                    run = run.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).flatten(0, 2)
                yield run + family.norm_offset if family.norm_offset and param.name.endswith("norm.weight") else run
