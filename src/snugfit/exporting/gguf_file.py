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
import torch
from gguf import GGMLQuantizationType
from torch import Tensor

from snugfit.data.chat_template import tokenizer_stops
from snugfit.exporting.gguf_blocks import AFFINE_FORMS, BLOCK_COLS, FORMS, encode
from snugfit.exporting.job import Job, Step
from snugfit.exporting.merged_weights import Form, Weights
from snugfit.formats.gguf.architecture import Architecture
from snugfit.formats.gguf.placement import Piece, Placement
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
_FILE_TYPES = {"F32": "ALL_F32", "MXFP4": "MOSTLY_MXFP4_MOE"} | {f"Q{n}_K": f"MOSTLY_Q{n}_K_M" for n in (3, 4, 5)}


@dataclass(frozen=True)
class _Tensor:
    piece: Piece
    param: Param  # with the dtype to write, if it has no form
    form: Form | None

    @property
    def kind(self) -> GGMLQuantizationType:
        return GGMLQuantizationType[self.form.name if self.form else _DENSE[self.param.dtype]]

    @property
    def nbytes(self) -> int:
        return prod(gguf.quant_shape_to_byte_shape(self.piece.shape, self.kind))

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
        self._placement = Placement(source.config, source.name)
        self._kinds = mixed_types(job.mix.name, source.anatomy) if job.mix else {}
        self._tensors = [tensor for param in job.params for tensor in self._place(param)]
        self.nbytes = sum(tensor.room for tensor in self._tensors)
        if (tokenizer := source.tokenizer()) is None:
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
        written = param if param.is_matrix else replace(param, dtype="float32")
        return [_Tensor(piece, written, self._form(param, piece)) for piece in self._placement.pieces(param)]

    def _form(self, param: Param, piece: Piece) -> Form | None:
        """Picks the smallest GGUF type that keeps the codes, or else the most precise. `job.bits` fixes the width."""
        job, inputs = self._job, piece.inputs
        if not param.is_matrix or param.cols % BLOCK_COLS or piece.axis is not None:
            return None
        if inputs is not None and (inputs.view(-1, BLOCK_COLS).diff() != 1).any():  # its blocks would be cut
            return None
        if job.mix or not (job.bits or param.scheme):
            return FORMS[self._kinds[param.name]] if param.name in self._kinds else None
        bits = job.bits and (OUTER_BITS if param.role == "head" else job.bits)
        forms = [form for form in AFFINE_FORMS if bits in (None, form.scheme.bits)]
        exact = [*forms, *(FORMS.values() if not bits and inputs is None else ())]
        return next((form for form in exact if job.keeps(param, form.scheme)), forms[0 if bits else -1])

    def _write_header(self, path: Path) -> None:
        """Writes the header, and extends the file to its full length."""
        factors = self._architecture.tensors
        writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[self._architecture.family.arch])
        writer.add_string(RECORD_KEY, " " * RECORD_BYTES)
        self._describe(writer)
        for name, values in factors.items():
            writer.add_tensor_info(name, values.shape, np.dtype("float32"), values.nbytes)
        for tensor in self._tensors:
            writer.add_tensor_info(
                tensor.piece.name, tensor.piece.shape, np.dtype("float32"), tensor.nbytes, tensor.kind
            )
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
        finally:
            writer.close()
        with path.open("r+b") as file:
            start = file.seek(round_up(path.stat().st_size, gguf.GGUF_DEFAULT_ALIGNMENT))
            for values in factors.values():
                start = file.seek(start + round_up(file.write(raw_bytes(values)), gguf.GGUF_DEFAULT_ALIGNMENT))
            file.truncate(start + self.nbytes)
            os.fsync(file.fileno())
        del writer
        release_memory(collect=True)

    def _describe(self, writer: gguf.GGUFWriter) -> None:
        job, counts = self._job, Counter[str]()
        for tensor in self._tensors:
            counts[tensor.kind.name] += prod(tensor.piece.shape) * (tensor.param.role == "linear")
        usual = job.mix.name if job.mix else counts.most_common(1)[0][0]
        base = Path(str(job.manifest.source.get("model")) if job.manifest else job.source.name).name
        base, tuned = base.removesuffix(".gguf"), job.adapter.path.parent.resolve().name if job.adapter else None
        writer.add_name(f"{base}-{tuned}" if tuned else base)
        if tuned:
            writer.add_basename(base)
            writer.add_finetune(tuned)
        writer.add_file_type(gguf.LlamaFileType[_FILE_TYPES.get(usual, f"MOSTLY_{usual}")])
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
                for offset, data in _runs(tensor, weights):
                    assert offset + data.nbytes <= tensor.nbytes
                    file.seek(start + offset)
                    file.write(raw_bytes(data := data.contiguous()))
                start += tensor.room
            file.flush()
            os.fsync(file.fileno())


def _runs(tensor: _Tensor, weights: Weights) -> Iterator[tuple[int, Tensor]]:
    """The tensor's bytes in runs, each with its offset. The model's rows are read in their own order."""
    piece, param = tensor.piece, tensor.param
    if piece.axis is not None:
        yield 0, piece.to_file(torch.cat([*weights.dense(param, None, range(0))]).view(param.shape))
        return
    places = torch.full((param.rows,), -1).index_copy_(0, piece.outputs, torch.arange(len(piece.outputs)))
    rows = range(int(piece.outputs.min()), int(piece.outputs.max()) + 1)
    for expert in param.each_expert():
        done = rows.start
        for run in _rows(tensor, weights, expert, rows):
            own, order = places[done : (done := done + len(run))].sort()
            own, order = own[own >= 0] + (expert or 0) * len(piece.outputs), order[own >= 0]
            cuts = (own.diff() > 1).nonzero()[:, 0] + 1
            for at, data in zip(own.tensor_split(cuts), run[order].tensor_split(cuts), strict=True):
                if len(at):
                    yield int(at[0]) * data[0].nbytes, data


def _rows(tensor: _Tensor, weights: Weights, expert: int | None, rows: range) -> Iterator[Tensor]:
    """With their columns in the file's order."""
    param, form, inputs = tensor.param, tensor.form, tensor.piece.inputs
    if form is None:
        yield from (run if inputs is None else run[:, inputs] for run in weights.dense(param, expert, rows))
        return
    for grid in weights.grids(param, expert, rows, form):
        run = encode(grid, form.scheme)
        if inputs is not None:
            run = run.view(len(run), param.cols // BLOCK_COLS, -1)[:, inputs[::BLOCK_COLS] // BLOCK_COLS].flatten(1)
        yield run
