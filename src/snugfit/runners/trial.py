"""Tries native programs against transformers' own forwards when a model is loaded.

The tests cover one version of transformers, and a part that is known by its name may compute something else in another.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from snugfit.kernels.cpu import operations as op
from snugfit.kernels.cpu.program import Batch, KVLayers, Sequences, Workspace
from snugfit.kernels.verification import TOLERANCE, disagreement, random_inputs
from snugfit.modeling.block_spec import LAYERS
from snugfit.modeling.skeleton import quiet
from snugfit.runners.builder import Builder
from snugfit.runners.device_experts import DeviceExperts
from snugfit.runners.fused import FusedExperts
from snugfit.runners.lowering import RESIDUAL, Place, lower_block
from snugfit.runners.native_model import NativeModel
from snugfit.runners.slot_states import SequenceState
from snugfit.spec.blocks import Attention, BlockSpec, Experts
from snugfit.spec.errors import SnugfitError, summarize
from snugfit.weights.install import weight_tensor
from snugfit.weights.weight_tensor import WeightTensor

TOKENS = 5
WIDENED_WEIGHTS = 2**20  # a larger matrix stays as it is, and is multiplied a slab at a time


def fault_of(trial: Callable[[], str | None]) -> str | None:
    try:
        with torch.no_grad(), quiet():
            return trial()
    except SnugfitError:
        raise
    except Exception as error:
        return f"it raised {type(error).__name__}: {summarize(error)}"


def try_block(block: nn.Module, spec: BlockSpec, tables: tuple[Tensor, Tensor], kernel: str) -> str | None:
    """`tables` are for TOKENS positions."""
    hidden, width = random_inputs(TOKENS, spec.hidden)[None], tables[0].shape[-1]
    layers, sequences, state = KVLayers(), Sequences(), SequenceState([spec], [0], torch.float32)
    options: dict[str, Any] = {"position_embeddings": tables, "position_ids": torch.arange(TOKENS)[None]}
    if isinstance(mixer := spec.mixer, Attention):
        keys, values = torch.zeros(2, 1, mixer.kv_heads, TOKENS, mixer.head_size, dtype=torch.float32, device="cpu")
        layers.add(keys, values, 1, mixer.kv_heads, mixer.head_size)
        options["attention_mask"] = torch.full((1, 1, TOKENS, TOKENS), -1e30).triu(1)
    sequences.add(0, 0, TOKENS, state=state.address)
    with _in_float32(block, kernel):
        builder = Builder(block, spec.floats, kernel)
        builder.add(op.Load(RESIDUAL, spec.hidden))
        lower_block(builder, spec, Place(table_width=width))
        builder.add(op.Store(RESIDUAL, spec.hidden))
        program = builder.finish()
        batch = Batch(Workspace().take(program, TOKENS), (1, TOKENS), torch.float32)
        found = batch.use_hidden(hidden)
        batch.use_tables([tables], [width])
        batch.use_cache(layers, sequences)
        program.run(batch)
        return _most_tokens_differ(found - hidden, type(block).forward(block, hidden, **options) - hidden)


def try_experts(module: nn.Module, spec: Experts, kernel: str) -> str | None:
    hidden, ids = random_inputs(2, spec.hidden), torch.tensor([[0], [spec.count - 1]])
    with _in_float32(module, kernel):
        inputs = hidden, ids, torch.tensor([[0.5], [2.0]])
        return disagreement(FusedExperts(module, spec, kernel, Workspace()).forward(*inputs), module(*inputs))


def try_grouped(experts: DeviceExperts, spec: Experts, dtype: torch.dtype, device: torch.device) -> str | None:
    ids, weights = torch.tensor([[0], [spec.count - 1]]), torch.tensor([[0.5], [2.0]], dtype=dtype)
    inputs = [each.to(device) for each in (random_inputs(2, spec.hidden).to(dtype), ids, weights)]
    return disagreement(experts.forward(*inputs).cpu(), experts.module(*inputs).cpu())


def try_outer(native: NativeModel, dtype: torch.dtype) -> str | None:
    """The model without its blocks, and the rotary tables that each block would get."""
    model, vocabulary, given = native.model, native.spec.head.rows, []
    ids, blocks = [vocabulary // 3, vocabulary // 2], model.get_submodule(LAYERS)

    def skip(hidden_states: Tensor, *args: Any, position_embeddings: Any = None, **options: Any) -> Tensor:
        given.append(position_embeddings)
        return hidden_states

    try:
        for block in blocks:
            vars(block)["forward"] = skip
        expected = _logits(model, ids)
    finally:
        for block in blocks:
            del vars(block)["forward"]
    tables = native.rotary(range(len(ids)), dtype)
    wanted = (tables[native.place(layer).table] for layer in range(len(blocks)))
    if not all(all(map(torch.equal, *pair)) for pair in zip(given, wanted, strict=True)):
        return "its blocks get other rotary tables"
    if not (native.programs.refresh() and (program := native.program(()))):
        return "the kernel cannot take its tensors"
    batch = Batch(Workspace().take(program, len(ids)), (1, len(ids)), dtype)
    batch.use_tokens(ids, [*range(len(ids))], vocabulary)
    program.run(batch)
    return disagreement(batch.logits, expected) if expected.isfinite().all() else None


def _logits(model: Any, ids: list[int]) -> Tensor:
    routing = {"output_router_logits": False} if getattr(model.config, "output_router_logits", False) else {}
    logits: Tensor = model(input_ids=torch.tensor([ids]), use_cache=False, **routing).logits[0]
    return logits


def _most_tokens_differ(found: Tensor, expected: Tensor) -> str | None:
    """By the median, since rounding may tip one token's choice of experts."""
    error = float(((found - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-30)).median())
    return None if error <= TOLERANCE or not expected.isfinite().all() else f"its result is off by {error:.1%}"


@contextmanager
def _in_float32(root: nn.Module, kernel: str) -> Iterator[None]:
    """Lets a module take float32 inputs, so that both paths give their products the same ones."""
    builder, kept = Builder(root, 0, kernel), []
    try:
        for path, module in root.named_modules():
            for name, tensor in list(module._parameters.items()):
                if tensor is None or isinstance(tensor, WeightTensor) or tensor.dtype == torch.float32:
                    continue
                transposed = bool(getattr(module, "is_transposed", False))
                matrix = builder.matrix(f"{path}.{name}", transposed) if tensor.numel() > WIDENED_WEIGHTS else None
                kept.append((module._parameters, name, tensor))
                module._parameters[name] = weight_tensor(matrix) if matrix else tensor.float()
        yield
    finally:
        for parameters, name, tensor in kept:
            parameters[name] = tensor
