"""The options that say how a model should fit."""

from dataclasses import dataclass

from snugfit.spec.anatomy import Anatomy
from snugfit.spec.errors import InputError
from snugfit.spec.hardware import Limits, check_run_device, parse_limits
from snugfit.spec.settings import DEFAULT_CONTEXT, Bits, Recipe, Workload, parse_bits


@dataclass(frozen=True)
class Fit:
    limits: Limits
    bits: Bits
    context: int | None  # None: DEFAULT_CONTEXT, or the model's own limit if that is less
    batch: int
    recipe: Recipe
    dtype: str
    trust_remote_code: bool

    def workload(self, anatomy: Anatomy) -> Workload:
        most = anatomy.max_context
        if self.context is None:
            return Workload(min(DEFAULT_CONTEXT, most or DEFAULT_CONTEXT), self.batch)
        if most and self.context > most:
            raise InputError(f"This model takes at most {most:,} tokens, so the context cannot be {self.context:,}.")
        return Workload(self.context, self.batch)


def parse_fit(
    memory: str | int | None = None,
    device: str = "auto",
    bits: int | str | None = "auto",
    context: int | None = None,
    batch: int = 1,
    method: str = "default",
    group_size: int = 64,
    dtype: object = "auto",
    trust_remote_code: bool = False,
) -> Fit:
    """Checks all that can be checked without the model."""
    check_run_device(device)
    Workload(DEFAULT_CONTEXT if context is None else context, batch)
    recipe = Recipe(method, group_size)
    return Fit(parse_limits(memory), parse_bits(bits), context, batch, recipe, str(dtype), trust_remote_code)
