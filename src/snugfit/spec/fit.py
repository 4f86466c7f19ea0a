"""The options that say how a model should fit."""

from dataclasses import dataclass

from snugfit.spec.anatomy import Anatomy
from snugfit.spec.errors import InputError
from snugfit.spec.hardware import Limits, parse_devices, parse_limits
from snugfit.spec.settings import DEFAULT_CONTEXT, MAX_CONTEXT, Bits, Recipe, Workload, parse_bits


@dataclass(frozen=True)
class Fit:
    limits: Limits
    devices: tuple[str, ...]  # empty for auto
    bits: Bits
    context: int | None  # None: DEFAULT_CONTEXT, or the model's own limit if that is less
    batch: int
    recipe: Recipe
    dtype: str
    trust_remote_code: bool
    forward_tokens: int | None = None  # of each sequence in a call of the model's forward, with all their logits

    def workload(self, anatomy: Anatomy) -> Workload:
        most = anatomy.max_context
        context = self.context or max(min(DEFAULT_CONTEXT, most or DEFAULT_CONTEXT), self.forward_tokens or 0)
        if most and context > most:
            raise InputError(f"This model takes at most {most:,} tokens, so the context cannot be {context:,}.")
        return Workload(context, self.batch, self.forward_tokens is not None, self.forward_tokens)


def parse_fit(
    memory: str | int | None = None,
    device: object = "auto",
    bits: int | str | None = "auto",
    context: int | None = None,
    batch: int = 1,
    method: str = "default",
    group_size: int = 64,
    dtype: object = "auto",
    trust_remote_code: bool = False,
    forward_tokens: int | None = None,
) -> Fit:
    """Checks all that can be checked without the model."""
    Workload(MAX_CONTEXT if context is None else context, batch, chunk=forward_tokens)
    limits, devices, recipe = parse_limits(memory), parse_devices(device), Recipe(method, group_size)
    return Fit(limits, devices, parse_bits(bits), context, batch, recipe, str(dtype), trust_remote_code, forward_tokens)
