"""A model's anatomy and footprint, from its config alone, by watching it run on shapes."""

from collections.abc import Iterable
from itertools import compress, pairwise
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from snugfit.modeling.kv_cache import can_rewind, is_plain
from snugfit.modeling.native_facts import native_facts
from snugfit.modeling.probe import Log, Probe, ProbeMatrix, takes_cache
from snugfit.modeling.skeleton import Model
from snugfit.modeling.tp_regions import find_regions
from snugfit.spec.anatomy import OUTER, Anatomy, Footprint, Fusion, Param
from snugfit.spec.errors import InputError, SnugfitError, summarize
from snugfit.spec.scheme import ITEM_BYTES, cache_row_bytes
from snugfit.spec.sizes import ceil_div
from snugfit.weights.install import aliases, install, weight_tensor
from snugfit.weights.roles import classify

_TRIAL_TOKENS = (4, 1)  # prefill and decoding can take different paths
_CONTEXT_KEYS = ("max_position_embeddings", "max_seq_len", "max_target_positions")
_SCANS = ("mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h")  # PEFT refuses an adapter on their out_proj
_ACTIVE_EXPERT_KEYS = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_top_k", "moe_k", "num_selected_experts")


class Inspector:
    """Measures a model by dry runs. It changes the skeleton that it is given."""

    def __init__(self, skeleton: Model) -> None:
        self._probe = Probe(skeleton)
        self._footprints: dict[tuple[int, int, int, Fusion], Footprint] = {}
        self.anatomy: Anatomy = self._guarded(self._anatomy)

    def measure(self, context: int, batch: int, chunk: int, fusion: Fusion) -> Footprint:
        key = context, batch, min(chunk, context) if self.anatomy.standard_cache else context, fusion
        if key not in self._footprints:
            self._footprints[key] = self._guarded(self._footprint, *key)
        return self._footprints[key]

    def _guarded(self, trace: Any, *args: object) -> Any:
        try:
            with torch.inference_mode(False):  # inference mode would hide operations from the dry run
                return trace(*args)
        except SnugfitError:
            raise
        except Exception as error:
            if self._probe.representatives:  # blocks that hand state to each other cannot be skipped
                self._probe.representatives = {}
                return self._guarded(trace, *args)
            raise InputError(
                f"snugfit cannot work out the memory of a {self._probe.model.config.model_type} model, "
                f"because its forward pass does not run on shapes alone: {summarize(error)}"
            ) from error

    def _anatomy(self) -> Anatomy:
        probe, model = self._probe, self._probe.model
        config, dtype = model.config.get_text_config(decoder=True), model.config.dtype
        names, tensors = aliases(model), model.state_dict()
        head = getattr(model.get_output_embeddings(), "weight", None)
        head_name = next((name for name, tensor in model.named_parameters() if tensor is head), None)
        params = [_describe(name, tensors[name], probe) for name in names]
        parameters = dict(model.named_parameters()).keys()
        for param in params:
            if param.name in parameters and len(param.shape) in (2, 3) and "float" in param.dtype:
                install(model, names[param.name], weight_tensor(ProbeMatrix(param, probe), "meta"))
        probe.log, cache = Log(), probe.new_cache()
        declared = len(cache.layers) if cache is not None else 0
        for tokens in _TRIAL_TOKENS:
            probe.forward(1, tokens, cache)

        params = classify(params, probe.log.uses, head_name, config.vocab_size)
        for param in params:
            if not param.is_matrix:
                install(
                    model, names[param.name], torch.empty(param.shape, dtype=tensors[param.name].dtype, device="meta")
                )
        units = (*dict.fromkeys([*probe.log.blocks, *probe.blocks]), OUTER)
        owners = {name: {_unit(alias, probe) for alias in group} for name, group in names.items()}
        last_of_lists = [a for a, b in pairwise([*probe.log.blocks, ""]) if _parent(a) != _parent(b)]
        lengths = {layer.get_seq_length() for layer in cache.layers if can_rewind(layer)} if declared else set()
        standard = bool(declared) and declared == len(cache.layers) and lengths <= {0, sum(_TRIAL_TOKENS)}
        top_k = _first_count(getattr(config, "ffn_config", config), _ACTIVE_EXPERT_KEYS) or 0
        return Anatomy(
            model_type=model.config.model_type,
            dtype=str(dtype).removeprefix("torch."),
            params=tuple(params),
            units=units,
            vocab_size=config.vocab_size,
            max_context=_max_context(model, config),
            active_experts=top_k,
            buffer_bytes=sum(b.nbytes for _, b in model.named_non_persistent_buffers(remove_duplicate=False)),
            exits=frozenset([*probe.log.exits, *last_of_lists]),
            joined=_joined(units, owners.values()),
            borrowed=frozenset(name for name, shared in owners.items() if OUTER in shared and len(shared) > 1),
            buffers=frozenset(names.keys() - parameters),
            linears=_adaptable(model),
            regions=find_regions(model, params),
            tied_head=len(names.get(head_name or "", ())) > 1,
            standard_cache=standard,
            rewinds=standard and all(map(can_rewind, cache.layers)),
            **native_facts(model, probe.blocks, standard, top_k),
        )

    def _footprint(self, context: int, batch: int, chunk: int, fusion: Fusion) -> Footprint:
        """Sizes the KV cache and the activations."""
        probe = self._probe
        probe.log, probe.fusion = Log(), fusion
        plain = probe.forward(batch, chunk)
        carry, narrow = probe.log.carry_bytes, 1.0
        if takes_cache(probe.model):
            cache = probe.new_cache()
            peak, layers = self._at_full_context(cache, context, batch, chunk)
            plain_layers = [is_plain(layer, context if self.anatomy.pools_windows else None) for layer in cache.layers]
            full = [size * whole for size, whole in zip(layers, plain_layers, strict=True)]
            narrow = _narrow_share(compress(cache.layers, plain_layers))
        else:
            count = max(len(probe.blocks), 1)
            peak, layers, full = 0, [self._state_bound(context, batch)] * count, [0] * count
        # The head's output, and a scaled, capped or float32 copy of it.
        logit_bytes = self.anatomy.vocab_size * (ITEM_BYTES[self.anatomy.dtype] + 4)
        shares = _block_caches(list(probe.blocks), layers, full)
        traced = max(plain), max([peak, *plain])
        return Footprint(chunk, sum(layers), sum(full), traced[1], logit_bytes, carry, shares, narrow, False, traced)

    def _at_full_context(self, cache: Any, context: int, batch: int, chunk: int) -> tuple[int, list[int]]:
        """The peak of the last chunk, and the bytes of each cache layer after it."""
        probe = self._probe
        if context <= 3 * chunk:
            if context > chunk:
                probe.forward(batch, context - chunk, cache)
            return max(probe.forward(batch, chunk, cache)), self._layer_bytes(cache)
        # Each step's memory is linear in the length so far: two chunks give the line, however long the context.
        probe.forward(batch, chunk, cache)
        second, smaller = probe.forward(batch, chunk, cache), self._layer_bytes(cache)
        third, larger = probe.forward(batch, chunk, cache), self._layer_bytes(cache)

        def extend(before: int, after: int, length: int) -> int:
            return after + max(after - before, 0) * max(length - 3 * chunk, 0) // chunk

        steps = zip(second, third, strict=True) if len(second) == len(third) else [(max(second), max(third))]
        windows = [getattr(layer, "sliding_window", None) or context for layer in cache.layers]
        layers = zip(smaller, larger, windows, strict=True)
        return (
            max(extend(before, after, context) for before, after in steps),
            [extend(before, after, min(context, window + chunk)) for before, after, window in layers],
        )

    def _layer_bytes(self, cache: Any) -> list[int]:
        """A skipped block's cache is as large as its representative's."""
        sizes = [sum(_storages(vars(layer)).values()) for layer in cache.layers]
        for twin, representative in self._probe.representatives.items():
            to, source = (int(name.rpartition(".")[2]) for name in (twin, representative))
            if max(to, source) >= len(sizes) or len(self._probe.blocks) != len(sizes):
                raise LookupError("the cache does not have one layer for each block")
            sizes[to] = max(sizes[to], sizes[source])  # an unused layer may hold a counter
        return sizes

    def _state_bound(self, context: int, batch: int) -> int:
        """For a model with a cache of its own kind: room for one block's key and value per token."""
        widest = max((param.cols for param in self.anatomy.matrices if param.role == "head"), default=0)
        return 2 * batch * context * widest * ITEM_BYTES[self.anatomy.dtype]


def _adaptable(model: Model) -> frozenset[str]:
    names = {f"{name}.weight" for name, module in model.named_modules() if isinstance(module, nn.Linear | Conv1D)}
    return frozenset(name for name in names if not (model.config.model_type in _SCANS and ".out_proj." in name))


def _describe(name: str, tensor: Tensor, probe: Probe) -> Param:
    return Param(name, tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."), _unit(name, probe))


def _unit(name: str, probe: Probe) -> str:
    owners = (name.rsplit(".", depth)[0] for depth in range(1, name.count(".") + 1))
    return next((owner for owner in owners if owner in probe.blocks), OUTER)


def _parent(name: str) -> str:
    return name.rpartition(".")[0]


def _joined(units: tuple[str, ...], owners: Iterable[set[str]]) -> frozenset[str]:
    """`owners` holds, for each tensor, the units that use it."""
    spans = [[units.index(unit) for unit in shared - {OUTER}] for shared in owners if len(shared - {OUTER}) > 1]
    return frozenset(unit for span in spans for unit in units[min(span) + 1 : max(span) + 1])


def _block_caches(blocks: list[str], layers: list[int], full: list[int]) -> dict[str, tuple[int, int]]:
    if len(layers) == len(blocks):
        return dict(zip(blocks, zip(layers, full, strict=True), strict=True))
    # Nothing says which block fills which layer, so each may have the largest.
    return dict.fromkeys(blocks, (max(layers, default=0) * ceil_div(len(layers), max(len(blocks), 1)), 0))


def _narrow_share(layers: Iterable[Any]) -> float:
    held = [each for layer in layers for each in (layer.keys, layer.values) if each is not None and each.numel()]
    return max((cache_row_bytes(t.shape[-1]) / (t.shape[-1] * t.element_size()) for t in held), default=1.0)


def _max_context(model: Model, config: Any) -> int | None:
    for name, table in model.named_modules():
        if name.endswith(".position_embeddings") and getattr(table, "padding_idx", None) is not None:
            return int(table.num_embeddings - table.padding_idx - 1)  # RoBERTa counts from past its padding index
    return _first_count(config, _CONTEXT_KEYS)


def _first_count(config: Any, keys: tuple[str, ...]) -> int | None:
    values = (getattr(config, key, None) for key in keys)
    return next((value for value in values if type(value) is int and value > 0), None)


def _storages(value: Any) -> dict[int, int]:
    if isinstance(value, Tensor):
        return {value.untyped_storage()._cdata: value.untyped_storage().nbytes()}
    members = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return {key: nbytes for member in members for key, nbytes in _storages(member).items()}
