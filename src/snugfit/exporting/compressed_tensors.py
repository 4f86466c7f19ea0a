"""The compressed-tensors format, as vLLM, its plugins and transformers read it.

A model gets one scheme: vLLM joins q, k and v under the first one's without checking, and transformers gives all
experts the same.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from snugfit.exporting.job import Job
from snugfit.exporting.merged_weights import Form
from snugfit.formats.huggingface.naming import Part
from snugfit.formats.huggingface.writer import Bundle
from snugfit.modeling.skeleton import Model
from snugfit.quant.packed import Grid
from snugfit.quantizing.targets import group_sizes_for, restrict
from snugfit.spec.anatomy import Anatomy, Param
from snugfit.spec.scheme import Layout, Scheme
from snugfit.spec.sizes import ceil_div
from snugfit.spec.targets import Target

Grids = Callable[[Param, int | None, range, Form], Iterator[Grid]]
_INT8_TOKENS = {"num_bits": 8, "type": "int", "strategy": "token", "symmetric": True, "dynamic": True}


class Compression:
    def __init__(self, job: Job, target: Target, model: Model, names: Mapping[str, list[Part]]) -> None:
        anatomy = restrict(job.source, target)
        self.matrices = {param.name for param in anatomy.matrices}
        self._scheme, self._dtype, self._int8 = _choose(job, target, anatomy), anatomy.dtype, target.int8_activations
        groups = f"in groups of {self._scheme.group_size}" if self._scheme.group_size else "by rows"
        self._form = Form(f"int{self._scheme.bits} {groups}", self._scheme, self._decode)
        # transformers goes by the model's names, and vLLM by the published ones.
        own = {f"{name}.weight" for name, module in model.named_modules() if isinstance(module, nn.Linear)}
        left = [p for p in job.params if len(p.shape) == 2 and p.name not in self.matrices and p.role == "dense"]
        dense = own - self.matrices | {names[param.name][0].name for param in left}
        self._ignored = sorted(name.removesuffix(".weight") for name in dense)
        self.notes = [f"{target.name} also rounds each token's activations to int8, which costs more."] * self._int8
        if self._int8 and any(param.experts for param in anatomy.matrices):
            self.notes.append("transformers cannot load experts in this form.")

    def settings(self) -> dict[str, Any]:
        """The config's `quantization_config`."""
        scheme, layout = self._scheme, "int-quantized" if self._int8 else "pack-quantized"
        weights = {"num_bits": scheme.bits, "type": "int", "symmetric": scheme.symmetry != "none", "dynamic": False}
        weights |= {"strategy": "group" if scheme.group_size else "channel", "group_size": scheme.group_size or None}
        activations = _INT8_TOKENS if self._int8 else None
        group = {"targets": ["Linear"], "format": layout, "weights": weights, "input_activations": activations}
        return {
            "quant_method": "compressed-tensors",
            "format": layout,
            "quantization_status": "compressed",
            "config_groups": {"group_0": group},
            "ignore": self._ignored,
        }

    def bundle(self, param: Param, part: Part, grids: Grids) -> Bundle:
        rows, bits = part.rows or range(param.rows), self._scheme.bits
        groups = ceil_div(param.cols, self._scheme.group_cols(param.cols))
        layouts = {"_scale": Layout((len(rows), groups), self._dtype)}
        if self._int8:
            layouts[""] = Layout((len(rows), param.cols), "int8")
        else:
            layouts |= {
                "_packed": Layout((len(rows), param.cols * bits // 32), "int32"),
                "_shape": Layout((2,), "int64"),
            }
        if self._scheme.symmetry == "none":
            layouts["_zero_point"] = Layout((ceil_div(len(rows) * bits, 32), groups), "int32")
        runs = partial(grids, param, part.expert, rows, self._form)
        pieces = partial(self._pieces, part.name, (len(rows), param.cols), runs)
        return Bundle({part.name + suffix: layout for suffix, layout in layouts.items()}, pieces)

    def _pieces(
        self, name: str, shape: tuple[int, int], runs: Callable[[], Iterator[Grid]]
    ) -> Iterator[tuple[str, Tensor]]:
        for grid in runs():
            yield f"{name}_scale", grid.scales.to(getattr(torch, self._dtype))
            if self._int8:
                yield name, (grid.codes ^ 128).view(torch.int8)
            else:
                yield f"{name}_packed", _words(grid.codes, self._scheme.bits)
            if self._scheme.symmetry == "none":  # packed along rows; every chunk but the last fills whole words
                yield f"{name}_zero_point", _words(grid.zeros.T.to(torch.uint8), self._scheme.bits).T
        if not self._int8:
            yield f"{name}_shape", torch.tensor(shape)

    def _decode(self, grid: Grid) -> Tensor:
        """Every runtime casts the scales to the model's dtype."""
        scales = grid.scales.to(getattr(torch, self._dtype)).float()
        return replace(grid, scales=scales).dequantize(self._scheme)


def _choose(job: Job, target: Target, anatomy: Anatomy) -> Scheme:
    """Picks the smallest scheme that keeps all the codes, or else the most precise. `job.bits` fixes the width."""
    held = {param.name for param in anatomy.matrices}
    matrices, sizes = [param for param in job.params if param.name in held], group_sizes_for(anatomy, target)
    experts, widths = any(param.experts for param in matrices), (job.bits,) if job.bits else target.widths
    largest_first = sorted(sizes, key=lambda size: (bool(size), -size))
    schemes = (target.scheme(bits, size, experts) for bits in widths for size in largest_first)
    exact = (scheme for scheme in schemes if all(job.keeps(param, scheme) for param in matrices))
    return next(exact, target.scheme(widths[-1], sizes[0], experts))


def _words(codes: Tensor, bits: int) -> Tensor:
    """Packs each row of 4-bit or 8-bit codes into int32 words, with the first code in the lowest bits."""
    codes = pad(codes, (0, -codes.shape[1] % (32 // bits)))
    packed = codes if bits == 8 else codes[:, 0::2] | codes[:, 1::2] << 4
    return packed.flatten().view(torch.int32).view(len(codes), -1)
