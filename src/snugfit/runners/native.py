"""The native runner: one call of the CPU kernel for each step, with the tokens of all sequences in one flat row.

It skips transformers' forward, whose bookkeeping takes as long as a small model's arithmetic. Prefill and decoding
share a forward pass, and no sequence's result depends on the others.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from snugfit.kernels.cpu.program import Batch, KVLayers, Program, Sequences
from snugfit.modeling.block_spec import BODY, EMBEDDING
from snugfit.runners.guard import Guard, float16_overflow
from snugfit.runners.image_tokens import Table, depth_of, is_plain, span_table
from snugfit.runners.module_state import is_hooked
from snugfit.runners.native_model import NativeModel, Tables
from snugfit.runners.slot_states import SequenceState, SlotStates
from snugfit.runners.step import Span
from snugfit.spec.blocks import Attention

ROTARY_AHEAD = 128  # positions whose angles are computed together while one sequence decodes
TORCH_DENSE_TOKENS = 32  # from this many, torch's AVX-512 and AMX products beat the kernel's for dense weights


class NativeRunner:
    """It holds raw addresses of the weights, so make another once the model may have changed."""

    def __init__(
        self, guard: Guard, model: NativeModel, programs: tuple[Program, Program], rings: tuple[int, ...]
    ) -> None:
        self._guard, self._model, self._programs, self._rings = guard, model, programs, rings
        self.dtype: torch.dtype = getattr(torch, guard.plan.anatomy.dtype)
        blocks = model.spec.blocks
        # The attention of each layer that is in the KV pool.
        self.pooled = {i: b.mixer for i, b in enumerate(blocks) if isinstance(b.mixer, Attention) and not rings[i]}
        self.new_state = partial(SequenceState, blocks, rings, self.dtype)
        self.slots = SlotStates(self.new_state) if len(self.pooled) < len(blocks) else None
        self._embedding_rows = len(model.model.get_submodule(EMBEDDING).weight)
        self.calls_modules = programs[0].calls_modules
        self._ahead: tuple[range, bool, Tables] = range(0), False, []

    @classmethod
    def of(cls, guard: Guard) -> "NativeRunner | None":
        """None unless this is all that the model's own forward would compute."""
        model, plan = guard.compiled.native, guard.plan
        if model is None or not model.programs.refresh():
            return None
        if any(
            is_hooked(part) or not guard.wraps_alone(part) for part in (guard.model, guard.model.get_submodule(BODY))
        ):
            return None
        rings = tuple(map(plan.ring_tokens, model.spec.windows))
        few = model.program(rings)
        many = model.program(rings, plan.bits is None and model.instruction_set.startswith("avx512"))
        return cls(guard, model, (few, many), rings) if few and many else None

    def use_cache(self, tensors: Callable[[int, Attention], tuple[Tensor, Tensor]]) -> None:
        """Takes each pooled layer's keys and values, [1, kv heads, tokens, head size]. Call it before `forward`."""
        self._layers = KVLayers()
        for index in range(len(self._model.spec.blocks)):
            if mixer := self.pooled.get(index):
                self._layers.add(*tensors(index, mixer), 1, mixer.kv_heads, mixer.head_size)
            else:
                self._layers.skip()

    def forward(self, spans: Sequence[Span]) -> list[Tensor]:
        guard, sequences, tokens, counts = self._guard, Sequences(), [], []
        wanted: list[int] = []  # the tokens that need logits
        for span in spans:
            sequences.add(
                span.offset, span.past, len(span.tokens), [b.position for b in span.branches], self._state(span)
            )
            tokens += [*span.tokens, *(branch.token for branch in span.branches)]
            counts.append(span.outputs + len(span.branches))
            wanted += range(len(tokens) - counts[-1], len(tokens))
        if not 0 <= min(tokens) <= max(tokens) < (size := self._embedding_rows):
            raise IndexError(f"a token is outside the embedding, which has {size:,} rows")
        program, space = self._programs[len(tokens) >= TORCH_DENSE_TOKENS], guard.compiled.space
        if depth := depth_of(spans):
            with_images = self._model.program(self._rings, False, depth)
            assert with_images is not None  # it takes the same tensors
            program = with_images
        batch = Batch(space.take(program, len(tokens)), (1, len(tokens)), self.dtype)
        batch.use_tokens(tokens, wanted, self._model.spec.head.rows)
        batch.use_tables(self._tables(spans), self._model.table_widths)
        batch.use_cache(self._layers, sequences)
        program.run(batch, min(guard.decode_threads, torch.get_num_threads()) if len(tokens) == 1 else 0)
        guard.compiled.trim()
        if self.dtype == torch.float16 and not batch.logits.isfinite().all():
            raise float16_overflow("the model")
        return [batch.logits] if len(spans) == 1 else list(batch.logits.split(counts))

    def _state(self, span: Span) -> int:
        if self.slots is None:
            return 0
        if span.branches or len(span.tokens) > self._guard.plan.longest_span:
            raise ValueError(f"a sequence's state has no room for a step of {len(span.tokens)} tokens and its branches")
        return self.slots.of(span).address

    def _tables(self, spans: Sequence[Span]) -> Tables:
        rope, first = self._guard.rope, spans[0]
        if len(spans) == len(first.tokens) == 1 and not (first.branches or first.images):
            return self._next_table(first.past + first.shift, first.total)
        if rope.switch is None and all(map(is_plain, spans)):
            positions = ([*range(span.past, span.length), *(b.position for b in span.branches)] for span in spans)
            return self._model.rotary([each for own in positions for each in own], self.dtype)
        parts, kinds = [], range(len(self._model.table_widths))
        for span in spans:
            with rope.within(span.total):
                parts.append([span_table(span, partial(self._table, kind)) for kind in kinds])
        by_kind = zip(*parts, strict=True)
        return [(torch.cat([cos for cos, _ in kind], 1), torch.cat([sin for _, sin in kind], 1)) for kind in by_kind]

    def _table(self, kind: int, positions: list[int]) -> Table:
        return self._model.rotary(positions, self.dtype)[kind]

    def _next_table(self, position: int, total: int) -> Tables:
        rope, (positions, long, tables) = self._guard.rope, self._ahead
        if position not in positions or long != rope.is_long(total):
            # Some kinds of scaling depend on the largest position that they are given.
            long = rope.is_long(total)
            end = rope.switch if rope.switch and not long else self._guard.plan.workload.context
            positions = range(position, max(min(position + ROTARY_AHEAD, end), position + 1))
            with rope.within(total):
                tables = self._model.rotary(positions, self.dtype)
            self._ahead = positions, long, tables
        return [(cos[0, position - positions.start], sin[0, position - positions.start]) for cos, sin in tables]
