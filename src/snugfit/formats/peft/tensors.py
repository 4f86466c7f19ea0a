"""Reads and writes an adapter's tensors. For a stack, PEFT has A's experts one above another, and B's interleaved."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from snugfit.formats.huggingface.reader import Checkpoint
from snugfit.formats.peft.adapter import expert_stacks, stored_shapes
from snugfit.formats.peft.base_model import Base
from snugfit.formats.peft.names import MAGNITUDES, NESTED, PREFIX
from snugfit.formats.stored.reader import Store
from snugfit.hub.model_files import ADAPTER_CONFIG
from snugfit.io.safetensors import SafetensorsWriter, open_safetensors
from snugfit.io.text import write_json
from snugfit.modeling.multimodal import text_prefixes
from snugfit.modeling.source import Source
from snugfit.spec.anatomy import Param
from snugfit.spec.errors import InputError
from snugfit.spec.scheme import Layout
from snugfit.spec.tuning import ADAPTER_WEIGHTS, Adapter, Lora, Tuning
from snugfit.weights.lora import Dora, LoraBranch, row_norms

ReadTrained = Callable[[str, tuple[int, int]], Tensor]  # by one of `trained_names`, and its shape as a matrix


def trained_names(param: Param) -> tuple[str, str, str]:
    """Of A, B and DoRA's magnitudes, in a checkpoint."""
    module = param.name.removesuffix(".weight")
    return f"{module}.lora_A.weight", f"{module}.lora_B.weight", f"{module}.{MAGNITUDES}"


def own_rows(param: Param) -> range:
    """Of the whole matrix, that a tensor-parallel shard has."""
    return range(param.cut.start, param.cut.stop) if param.cut and not param.cut.columns else range(param.rows)


def cut_halves(param: Param, down: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    """For a tensor-parallel shard: slices A if the matrix is split by columns, and B if by rows."""
    if param.cut is None:
        return down, up
    own = slice(param.cut.start, param.cut.stop)
    return (down[..., own].contiguous(), up) if param.cut.columns else (down, up[..., own, :].clone())


def row_squares(base: Store | Checkpoint, param: Param, lora: LoraBranch | None = None) -> Tensor:
    """The sum of the squares of each of its `own_rows`, over all columns, with the whole `lora` if there is one."""
    whole, squares = replace(param.whole(), dtype="float32"), []
    for start, stop in whole.runs(own_rows(param)):
        values = base.read_rows(whole, None, start, stop)
        squares.append((lora.merged(values, None, slice(start, stop)) if lora else values).square().sum(1))
    return torch.cat(squares)


class AdapterReader:
    def __init__(self, adapter: Adapter, base: Store | Checkpoint) -> None:
        self._adapter, self._base, self._tensors = adapter, base, open_safetensors(adapter.path)

    def read(self, param: Param, device: torch.device) -> LoraBranch:
        layer = self._adapter.layers[param.name]
        down, up = (self._tensor(f"{layer.key}.lora_{half}.weight") for half in "AB")
        if layer.stacked:
            down, up = down.view(param.experts, layer.rank, -1), up.view(len(up), -1, param.experts).permute(2, 0, 1)
            down, up = (each.contiguous() for each in ((up.mT, down.mT) if layer.swapped else (down, up)))
        dora, rows = None, own_rows(param)
        if layer.dora:
            norms = row_norms(row_squares(self._base, param, LoraBranch(down, up, layer.scale)))
            dora = Dora(self._tensor(f"{layer.key}.{MAGNITUDES}")[rows.start : rows.stop].to(device), norms.to(device))
        down, up = cut_halves(param, down, up)
        return LoraBranch(down.to(device), up.to(device), layer.scale, dora=dora)

    def _tensor(self, key: str) -> Tensor:
        values = self._tensors[key].read().view(self._tensors[key].shape).float()
        if not values.isfinite().all():
            raise InputError(f"{key} in {self._adapter.path} is not finite.")
        return values


def write_adapter(folder: Path, source: Source, read: ReadTrained, tuning: Tuning, base: Base) -> None:
    """Uses the layer names that PEFT finds when it loads the same checkpoint."""
    own, published = text_prefixes(source)
    layers = _with_keys(source, tuning.layers(source.anatomy))

    def renamed(name: str) -> str:
        return published + name.removeprefix(own) if name.startswith(own) else name

    layouts: dict[str, Layout] = {}
    for param, layer in layers.items():
        shapes = *stored_shapes(param, layer), (param.rows,)
        layouts |= {PREFIX + renamed(k): Layout(s, "float32") for k, s in zip(_keys(layer), shapes, strict=False)}
    with SafetensorsWriter(folder / ADAPTER_WEIGHTS, layouts, base.to_metadata()) as writer:
        for param, layer in layers.items():
            for key, values in zip(_keys(layer), _stored(param, layer, read), strict=True):
                writer.append(PREFIX + renamed(key), values)
        writer.finish()
    named = {renamed(param.name).removesuffix(".weight"): layer for param, layer in layers.items()}
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base.name,
        "revision": base.commit,
        "r": tuning.rank,
        "lora_alpha": tuning.alpha,
        "lora_dropout": tuning.dropout,
        "target_modules": [name for name, layer in named.items() if not layer.stacked],
        "fan_in_fan_out": all(param.transposed and not param.experts for param in layers),
        "bias": "none",
        "inference_mode": True,
    }
    more = {
        "target_parameters": [name for name, layer in named.items() if layer.stacked],
        "use_dora": tuning.dora,
        "rank_pattern": {name: layer.rank for name, layer in named.items() if layer.rank != tuning.rank},
        "alpha_pattern": {
            name: each.alpha for name, each in named.items() if tuning.start and each.alpha != tuning.alpha
        },
    }
    write_json(folder / ADAPTER_CONFIG, config | {key: value for key, value in more.items() if value})


def _with_keys(source: Source, layers: Mapping[str, Lora]) -> dict[Param, Lora]:
    """With the keys that they have in the text model, and in PEFT's orientation."""
    params = (param for param in source.anatomy.matrices if param.name in layers)
    found = {param: replace(layers[param.name], key=param.name.removesuffix(".weight")) for param in params}
    for module, stacks in expert_stacks(source).items() if any(param.experts for param in found) else ():
        for depth, (param, swapped) in enumerate(each for each in reversed(stacks) if each[0] in found):
            found[param] = replace(found[param], key=module + NESTED * depth, swapped=swapped)
    return found


def _keys(layer: Lora) -> list[str]:
    return [f"{layer.key}.{leaf}" for leaf in ("lora_A.weight", "lora_B.weight", *[MAGNITUDES] * layer.dora)]


def _stored(param: Param, layer: Lora, read: ReadTrained) -> Iterator[Tensor]:
    names, count = trained_names(param), param.experts or 1
    down = read(names[0], (count * layer.rank, param.cols)).view(count, layer.rank, -1)
    up = read(names[1], (count * param.rows, layer.rank)).view(count, -1, layer.rank)
    down, up = (up.mT, down.mT) if layer.swapped else (down, up)
    yield from (down.flatten(0, 1), up.permute(1, 2, 0).flatten(1))
    if layer.dora:
        yield read(names[2], (param.rows, 1))
