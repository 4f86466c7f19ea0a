"""A whole model as one native program, from the embedding to the logits."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from snugfit.kernels.cpu import operations as op
from snugfit.kernels.cpu.program import Batch, Program
from snugfit.modeling.block_spec import BODY, EMBEDDING, LAYERS, ROTARY
from snugfit.runners.builder import Builder, NotNativeError
from snugfit.runners.image_tokens import put_rows
from snugfit.runners.lowering import RESIDUAL, Place, lower_block
from snugfit.runners.module_state import Programs, is_intercepted
from snugfit.spec.blocks import ModelSpec, Opaque

Tables = list[tuple[Tensor, Tensor]]  # cosines and sines of [1, tokens, width], for each kind of layer


class NativeModel:
    def __init__(self, model: Any, spec: ModelSpec, instruction_set: str) -> None:
        self.model, self.spec, self.instruction_set = model, spec, instruction_set
        self._kinds = list(dict.fromkeys(spec.rotary_kinds))
        parts = ((index, block.feed_forward) for index, block in enumerate(spec.blocks))
        opaque = [f"{LAYERS}.{index}.{part.path}" for index, part in parts if isinstance(part, Opaque)]
        self.programs: Programs[Program] = Programs(model, [EMBEDDING, ROTARY, *opaque], [model.get_submodule(BODY)])
        self._embedding = model.get_submodule(EMBEDDING)
        self.table_widths = [cos.shape[-1] for cos, _ in self.rotary(range(1), torch.float32)]

    def rotary(self, positions: Sequence[int], dtype: torch.dtype) -> Tables:
        """From the model's own module, so that every kind of scaling is its own."""
        rotary, like, ids = self.model.get_submodule(ROTARY), torch.empty(0, dtype=dtype), torch.tensor([[*positions]])
        pairs = (rotary(like, ids, *[kind] * bool(kind)) for kind in self._kinds)
        return [(cos.contiguous(), sin.contiguous()) for cos, sin in pairs]

    def place(self, layer: int, ring: int = 0) -> Place:
        table = self._kinds.index(self.spec.rotary_kinds[layer])
        return Place(layer, table, self.table_widths[table], self.spec.windows[layer], ring)

    def program(self, rings: tuple[int, ...], torch_dense: bool = False, depth: int = 0) -> Program | None:
        """`rings` has the `Place.ring` of each block to run. None if the kernel cannot take some tensor.

        It puts in so many layers of the rows that images' tokens have.
        """
        return self.programs.get((rings, torch_dense, depth), partial(self._build, rings, torch_dense, depth))

    def _build(self, rings: tuple[int, ...], torch_dense: bool, depth: int) -> Program | None:
        spec, hidden, blocks = self.spec, self.spec.norm.size, self.model.get_submodule(LAYERS)
        builder = Builder(self.model, max(block.floats for block in spec.blocks), self.instruction_set, torch_dense)
        try:
            self._embed(builder, depth > 0)
            for layer, ring in enumerate(rings):
                block = builder.root = blocks[layer]
                # A hook sees every token.
                last = layer == len(rings) - 1 >= depth - 1 and all(_is_stock(module) for module in block.modules())
                following = (blocks[layer + 1], spec.blocks[layer + 1]) if layer + 1 < len(rings) else None
                lower_block(builder, spec.blocks[layer], replace(self.place(layer, ring), following=following), last)
                if layer + 1 < depth:
                    builder.call(partial(_put_images, hidden, layer + 1))
            builder.add(*[op.Select(hidden)] * (not builder.selected))
            builder.root, builder.selected = self.model, True
            builder.normalize(spec.norm, op.Runs(RESIDUAL, hidden), RESIDUAL)
            builder.add(op.Round(RESIDUAL, hidden))
            builder.project(RESIDUAL, (spec.head, op.LOGITS))
        except NotNativeError:
            return None
        _rescale(
            builder, op.Runs(op.LOGITS, spec.head.rows), rounded=False, factor=spec.logit_factor, cap=spec.logit_cap
        )
        return builder.finish()

    def _embed(self, builder: Builder, images: bool) -> None:
        module, row = self.model.get_submodule(EMBEDDING), op.Runs(RESIDUAL, self.spec.norm.size)
        stock = module is self._embedding and not is_intercepted(module) and module.max_norm is None
        if (
            stock
            and module.weight.shape[1] == row.width
            and builder.embed(builder.matrix(f"{EMBEDDING}.weight"), RESIDUAL)
        ):
            scale = getattr(module, "embed_scale", None)
            _rescale(builder, row, rounded=False, factor=1.0 if scale is None else float(scale.to(module.weight.dtype)))
        else:
            builder.call(partial(_look_up, module, row))
        if images:
            builder.call(partial(_put_images, row.width, 0))
        _rescale(builder, row, rounded=True, factor=self.spec.embedding_factor)


def _is_stock(module: nn.Module) -> bool:
    return not is_intercepted(module) and type(module).__module__.startswith(("torch.", "transformers."))


def _rescale(builder: Builder, row: op.Runs, rounded: bool, factor: float, cap: float = 0.0) -> None:
    """In the model's dtype, as transformers does. `rounded` says that the values are in it already."""
    builder.add(*[op.Round(row.at, row.width)] * (not rounded))
    if factor != 1 or cap:
        builder.add(op.Scale(row, row.at, factor, cap=cap), op.Round(row.at, row.width))


def _look_up(embedding: nn.Module, row: op.Runs, batch: Batch) -> None:
    batch.columns(row.at, row.width).copy_(embedding(torch.tensor([batch.ids])))


def _put_images(hidden: int, layer: int, batch: Batch) -> None:
    put_rows(batch.columns(RESIDUAL, hidden)[0], batch.ids, layer)
