"""A weightless model that notes how each of its matrices is used."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from snugfit.kernels.dispatch import Slab
from snugfit.modeling import compat
from snugfit.modeling.dry_run import FusedAttention, LiveBytes
from snugfit.modeling.grouped_attention import attend_in_groups
from snugfit.modeling.latent_attention import attend_latently
from snugfit.modeling.skeleton import Model, find_blocks, quiet
from snugfit.spec.anatomy import Fusion, Param
from snugfit.weights.matrix import Matrix

# These take the standard cache, but cannot continue from it by more than one token at a time.
_WHOLE_PROMPTS = ("recurrent_gemma", "zamba")


@dataclass
class Log:
    """What a dry run saw."""

    uses: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))  # by name, in order of first use
    blocks: list[str] = field(default_factory=list)  # in order of use
    exits: set[str] = field(default_factory=set)  # blocks after which the code around them computed
    carry_bytes: int = 0


class ProbeMatrix(Matrix):
    def __init__(self, param: Param, probe: "Probe") -> None:
        super().__init__(param)
        self.probe = probe

    def slabs(self, expert: int | None) -> Iterator[Slab]:
        self.probe.log.uses[self.param.name].add("read")
        yield torch.empty(self.param.rows, self.param.cols, dtype=getattr(torch, self.param.dtype), device="meta")

    def lookup(self, ids: Tensor, dtype: torch.dtype) -> Tensor:
        self.probe.log.uses[self.param.name].add("lookup")
        return torch.empty(len(ids), self.param.cols, device="meta").to(dtype)

    def multiply(self, x: Tensor, bias: Tensor | None, expert: int | None) -> Tensor:
        return self._product(x, self.param.rows, "multiply")

    def multiply_reversed(self, x: Tensor, expert: int | None) -> Tensor:
        return self._product(x, self.param.cols, "reversed")

    def _product(self, x: Tensor, width: int, use: str) -> Tensor:
        self.probe.log.uses[self.param.name].add(use)
        wide = x.float() if x.dtype == torch.float16 else x.contiguous()  # as the kernel does
        return wide.new_empty((*x.shape[:-1], width)).to(x.dtype)


class Probe:
    """Dry runs of `model`. Of blocks that are built alike only the first runs; the others repeat its result."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.blocks = find_blocks(model)
        self.representatives = find_representatives(self.blocks, model)  # for each skipped block
        self.log = Log()
        self.live = LiveBytes()
        self.fusion: Fusion = "any"

    def new_cache(self) -> Any:
        return DynamicCache(config=self.model.config) if takes_cache(self.model) else None

    def forward(self, batch: int, tokens: int, cache: Any = None, logit_positions: int = 1) -> list[int]:
        """The bytes alive after each step, counting from the start of this pass."""
        self.log.blocks.clear()
        self.live.series, start = [], self.live.now
        options = forward_options(self.model, cache, logit_positions)
        with torch.no_grad(), quiet(), self._twins_skipped(start), FusedAttention(self.fusion), self.live:
            self.model(input_ids=torch.empty(batch, tokens, dtype=torch.int64, device="meta"), **options)
        return [nbytes - start for nbytes in self.live.series]

    @contextmanager
    def _twins_skipped(self, start: int) -> Iterator[None]:
        results: dict[str, Any] = {}
        steps = 0  # allocations up to the end of the last block

        def forward_of(name: str, real: Callable[..., Any]) -> Callable[..., Any]:
            def forward(*args: Any, **kwargs: Any) -> Any:
                nonlocal steps
                if self.log.blocks and len(self.live.series) > steps:
                    self.log.exits.add(self.log.blocks[-1])
                self.log.blocks.append(name)
                result = run(*args, **kwargs)
                steps = len(self.live.series)
                return result

            def run(*args: Any, **kwargs: Any) -> Any:
                representative = self.representatives.get(name)
                if representative not in results:
                    self.log.carry_bytes = max(self.log.carry_bytes, self.live.now - start)
                    results[name] = real(*args, **kwargs)
                    return results[name] if name in representing else results.pop(name)
                for used, uses in list(self.log.uses.items()):
                    if used.startswith(f"{representative}."):
                        self.log.uses[name + used.removeprefix(representative)] |= uses
                return results[representative]

            return forward

        representing = set(self.representatives.values())
        for name, block in self.blocks.items():
            vars(block)["forward"] = forward_of(name, block.forward)
        on_host = self.fusion == "any"
        altered = [] if on_host else [*attend_latently(self.model, always=True), *attend_in_groups(self.model)]
        try:
            yield
        finally:
            results.clear()
            for module in (*self.blocks.values(), *altered):
                vars(module).pop("forward", None)


def takes_cache(model: Model) -> bool:
    """Whether the model keeps its state in transformers' standard cache, so that prefill can go in chunks."""
    named = inspect.signature(model.forward).parameters
    standard = "cache" in named and compat.supports_dynamic_cache(model)
    return standard and model.config.model_type not in _WHOLE_PROMPTS


def forward_options(model: Model, cache: Any, logit_positions: int) -> dict[str, Any]:
    """Keywords for a forward pass. `logit_positions` counts from the end, and 0 is all of them."""
    options: dict[str, Any] = {"use_cache": False} if cache is None else {"cache": cache, "use_cache": True}
    if "logits_to_keep" in inspect.signature(model.forward).parameters:
        options["logits_to_keep"] = logit_positions
    return options


def find_representatives(blocks: dict[str, nn.Module], model: Model) -> dict[str, str]:
    """For each block that is built like an earlier one, the first of them."""
    kinds = getattr(model.config, "layer_types", None) or ()
    first: dict[object, str] = {}
    representatives = {}
    for name, block in blocks.items():
        parent, _, index = name.rpartition(".")
        kind = kinds[int(index)] if index.isdigit() and int(index) < len(kinds) else None
        representative = first.setdefault((parent, kind, _structure(block)), name)
        if representative != name:
            representatives[name] = representative
    return representatives


def _structure(block: nn.Module) -> tuple[object, ...]:
    """Classes, shapes and switches. Numbers are left out, since every block has its own index."""
    shapes = [(name, tensor.shape) for name, tensor in block.named_parameters()]
    switches = [
        (type(module), *(value for value in vars(module).values() if value is None or type(value) in (bool, str)))
        for module in block.modules()
    ]
    return *shapes, *switches
