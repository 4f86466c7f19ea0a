"""The native runner: a Llama-shaped model in the CPU kernel, with the tokens of all sequences in one flat row.

It skips transformers' forward, whose bookkeeping takes as long as a small model's arithmetic. Prefill and decoding
share a forward pass, and no sequence's result depends on the others.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from snugfit.kernels.cpu.block import Sequences, Stack, StackCall
from snugfit.runners.fused_block import Compiled, fused_blocks, is_hooked, run_steps
from snugfit.runners.guard import Guard
from snugfit.runners.step import Span


class NativeRunner:
    """It holds raw addresses of the weights, so make another once the model may have changed."""

    def __init__(self, guard: Guard, blocks: list[Compiled]) -> None:
        self._guard, self._blocks, self.shape = guard, blocks, blocks[0].kernel.shape

    @classmethod
    def of(cls, guard: Guard) -> "NativeRunner | None":
        """None unless this is all that the model's own forward would compute."""
        model: Any = guard.model
        if not guard.plan.native or any(
            is_hooked(part) or not guard.wraps_alone(part) for part in (model, model.model)
        ):
            return None
        blocks = [fused and fused.alone() for fused in fused_blocks(model)]
        found = [block for block in blocks if block]
        whole = len(found) == len(blocks) == model.config.num_hidden_layers
        return cls(guard, found) if whole and len({block.kernel.shape for block in found}) == 1 else None

    def use_cache(self, layers: Sequence[tuple[Tensor, Tensor]]) -> None:
        """Each block's keys and values. Call it before `forward`."""
        self._stack = Stack([block.kernel for block in self._blocks], layers)

    def forward(self, spans: Sequence[Span]) -> list[Tensor]:
        model: Any = self._guard.model
        batch, tokens, counts = Sequences(), [], []
        wanted: list[int] = []  # the tokens that need logits
        for span in spans:
            batch.add(span.offset, span.past, len(span.tokens), [branch.position for branch in span.branches])
            tokens += [*span.tokens, *(branch.token for branch in span.branches)]
            counts.append(span.outputs + len(span.branches))
            wanted += range(len(tokens) - counts[-1], len(tokens))
        hidden = model.model.embed_tokens(torch.tensor([tokens]))
        threads = min(self._guard.decode_threads, torch.get_num_threads()) if len(tokens) == 1 else 0
        space = self._blocks[0].space
        call = StackCall(self._stack, hidden, *self._rotary(hidden, spans, batch), batch, space, threads)
        if self._stack.whole:
            call.run_all()
        else:
            for index, block in enumerate(self._blocks):
                call.enter(index)
                run_steps(call, block.external)
        hidden = call.out[0] if len(wanted) == len(tokens) else call.out[0, wanted]
        del call
        space.trim()
        logits: Tensor = model.lm_head(model.model.norm(hidden))
        return [logits] if len(spans) == 1 else list(logits.split(counts))

    def _rotary(self, hidden: Tensor, spans: Sequence[Span], batch: Sequences) -> tuple[Tensor, Tensor]:
        model: Any = self._guard.model
        rope, positions = self._guard.rope, torch.frombuffer(batch.positions, dtype=torch.int64)[None]
        if rope.switch is None:
            cos, sin = model.model.rotary_emb(hidden, position_ids=positions)
            return cos, sin
        tables = []
        for span, own in zip(spans, positions.split([len(s.tokens) + len(s.branches) for s in spans], 1), strict=True):
            with rope.within(span.total):
                tables.append(model.model.rotary_emb(hidden, position_ids=own))
        return torch.cat([cos for cos, _ in tables], 1), torch.cat([sin for _, sin in tables], 1)
