"""Writes a stored model of random codes at a published model's widths, in the schemes that `--bits 4` gives."""

import argparse
import shutil
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from math import log, sqrt
from pathlib import Path

import numpy as np
import torch
from shapes import SHAPES
from torch import Tensor
from transformers import PreTrainedConfig

from snugfit.formats.stored.manifest import Entry, Manifest
from snugfit.formats.stored.writer import complete, unit_files, write_file
from snugfit.hub.model_files import CONFIG_FILE
from snugfit.io.text import read_json
from snugfit.kernels.cpu.quantizing import round_stage
from snugfit.modeling.source import open_source
from snugfit.quant.solver import Solver
from snugfit.quantizing.job import Job
from snugfit.spec.anatomy import Param
from snugfit.spec.settings import Recipe

# What a block adds to the residual stream, beside an embedding of size 1. Attention adds much the same to every token,
# so at full size the routers would see little else, and choose the same experts each time.
BRANCH_SIZE = 0.25
DECAY_RATE = 1 / 16  # of DeltaNet's state. A fast one underflows within a chunk of the prompt.
_BRANCH_ENDS = ("o_proj", "out_proj", "down_proj")
_NORMS_ADD_ONE = ("gemma3_text", "qwen3_5_moe_text")

Rows = Callable[[int, int], Tensor]  # rows from start to stop, as [out, in]
Supply = Callable[[Param], float | Tensor | Rows | None]


def spread(param: Param) -> float:
    """The standard deviation of a matrix's random weights."""
    if param.role == "embedding":
        return 1.0
    return (BRANCH_SIZE if any(end in param.name for end in _BRANCH_ENDS) else 1.0) / sqrt(param.cols)


def generator() -> np.random.Generator:
    return np.random.Generator(np.random.SFC64(0))


def random_bytes(random: np.random.Generator, count: int) -> np.ndarray:
    return random.bit_generator.random_raw(-(-count // 8)).view(np.uint8)[:count]


def dense_values(param: Param, model_type: str, random: np.random.Generator, size: float | None = None) -> Tensor:
    """Of a tensor that is not quantized, in float32. With a `size`, it is random whatever its name."""
    if size is None:
        if param.name.endswith("norm.weight"):
            adds_one = model_type in _NORMS_ADD_ONE and "linear_attn" not in param.name
            return torch.full(param.shape, 0.0 if adds_one else 1.0)
        if param.name.endswith("A_log"):
            return torch.full(param.shape, log(DECAY_RATE))
        size = 1 / sqrt(param.shape[-1]) if param.name.endswith("weight") else 0.01  # or else a bias or sink
    return torch.from_numpy(random.standard_normal(param.shape, np.float32) * size)


def write_stored(config: PreTrainedConfig, folder: Path, supply: Supply = lambda _: None, layout: str = "auto") -> Path:
    """Does nothing if `folder` exists. It holds about a slab in memory at a time, however deep the model.

    `supply` is asked about each tensor, and may answer with:
    - None, for the usual random weights;
    - a number, for random weights of that standard deviation, which may be 0;
    - a tensor of its values. A quantized matrix is [out, in], or a stack of those, and is not calibrated;
    - for a quantized matrix, a function that gives a run of its rows. A stack's experts lie one above another.
    """
    if folder.exists():
        return folder
    shutil.rmtree(pending := folder.with_name(f".{folder.name}.partial"), ignore_errors=True)
    pending.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as scratch:
        config.save_pretrained(scratch)
        source = open_source(scratch)
        job = Job(source, Recipe(layout=layout), calibration="random", bits=4)
        anatomy = job.anatomy({})
        entries: dict[str, Entry] = {}
        pieces = partial(_pieces, supply, config.model_type, generator())
        for unit, filename in unit_files(anatomy).items():
            written = write_file(pending / filename, [p for p in anatomy.params if p.unit == unit], pieces)
            entries |= {entry.param.name: entry for entry in written}
        manifest = Manifest({"model": folder.name, "revision": "random"}, job.settings, entries)
        complete(pending, source.origin, manifest, read_json(Path(scratch, CONFIG_FILE)))
    return pending.rename(folder)


def _pieces(supply: Supply, model_type: str, random: np.random.Generator, param: Param) -> Iterator[tuple[str, Tensor]]:
    given = supply(param)
    if param.scheme is None:
        assert not callable(given), f"{param.name} is dense, so it takes a tensor"
        values = given if isinstance(given, Tensor) else dense_values(param, model_type, random, given)
        yield "values", values.to(getattr(torch, param.dtype))
        return
    for expert in range(param.experts or 1):
        if isinstance(given, Tensor):
            yield from _rounded(param, lambda start, stop: given.flatten(0, -2)[start:stop], expert * param.rows)
        elif callable(given):
            yield from _rounded(param, given, expert * param.rows)
        else:
            yield from _random(param, spread(param) if given is None else given, random)


def _random(param: Param, size: float, random: np.random.Generator) -> Iterator[tuple[str, Tensor]]:
    """As from the default method, the channel scales carry the weights' size, and differ from matrix to matrix."""
    scheme = param.scheme
    assert scheme is not None
    yield "channel_scales", torch.from_numpy((random.uniform(0.8, 1.2, param.cols) * (size or 1)).astype(np.float32))
    levels = np.array(scheme.table or range(-scheme.middle_code, scheme.middle_code))
    unit = 1 / sqrt(np.mean(np.square(levels))) / 3.1 if size else 0.0  # gives uniform codes a deviation of about 1
    for start, stop in param.slabs():
        layouts = scheme.layouts(stop - start, param.cols)
        yield "codes", torch.from_numpy(random_bytes(random, layouts["codes"].nbytes))
        if scheme.affine:
            middle = (random_bytes(random, layouts["zeros"].nbytes) & 1) + (scheme.middle_code - 1)
            yield "scales", torch.full(layouts["scales"].shape, 3.1 * unit, dtype=torch.float16)
            yield "zeros", torch.from_numpy(middle)
            continue
        # E3M4 scales from 2 to 4, of either sign.
        yield "scales", torch.from_numpy(random_bytes(random, layouts["scales"].nbytes) & 0x8F | 0x40)
        yield "block_scales", torch.full(layouts["block_scales"].shape, unit, dtype=torch.float16)


def _rounded(param: Param, rows: Rows, first: int) -> Iterator[tuple[str, Tensor]]:
    solver = Solver(param, "default", torch.device("cpu"), round_stage=round_stage)
    yield from solver.solve(lambda start, stop: rows(first + start, first + stop), None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=SHAPES)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int)
    options = parser.parse_args()
    write_stored(SHAPES[options.name].config(options.layers), options.folder)


if __name__ == "__main__":
    main()
