"""The options that say how a model should fit, once they are checked. spec/declarations.py declares them."""

from dataclasses import dataclass, field, replace
from typing import Any

from snugfit.spec.anatomy import Anatomy
from snugfit.spec.declarations import MODEL_OPTIONS, SAMPLING_OPTIONS, check_keywords, parsed
from snugfit.spec.errors import InputError
from snugfit.spec.hardware import Limits
from snugfit.spec.mesh import Degrees
from snugfit.spec.settings import (
    DEFAULT_CONTEXT,
    MAX_CONTEXT,
    Bits,
    Recipe,
    Sampling,
    Workload,
)
from snugfit.spec.tuning import Tuning
from snugfit.spec.vision import Vision


@dataclass(frozen=True)
class Options:
    limits: Limits
    devices: tuple[str, ...]  # empty for auto
    bits: Bits
    context: int | None  # None: DEFAULT_CONTEXT, or the model's own limit if that is less
    batch: int
    recipe: Recipe
    dtype: str
    trust_remote_code: bool
    forward_tokens: int | None = None  # of each sequence in a call of the model's forward, with all their logits
    cache_bits: Bits = "auto"
    page_cache: bool | None = None  # whether streamed weights go through it; None leaves that to the plan
    draft: str | None = None  # a draft model, for speculative decoding
    lookup: bool = False  # speculative decoding by prompt lookup
    adapter: str | None = None  # a folder
    tuning: Tuning | None = None
    degrees: Degrees = field(default_factory=Degrees)
    revision: str | None = None  # a branch, tag or commit on the Hub
    force_adapter: bool = False  # it may have been trained on other weights
    threads: int | None = None  # for all of a machine's ranks together
    chosen: frozenset[str] = frozenset()  # the settings of `recipe` that the user gave
    starts_ranks: bool = False  # the plan may choose tensor parallelism, though no degree was asked for
    base_checksum: str | None = None  # of the quantized weights that the adapter learned on
    constrained: bool = False  # as in Workload, like the next
    served: bool = False
    vision: bool | None = None  # whether to plan for images
    offers_vision: bool = False  # if that is None, they are planned for where it costs nothing
    measured_vision: Vision | None = None

    def workload(self, anatomy: Anatomy) -> Workload:
        most = anatomy.max_context
        context = self.context or max(min(DEFAULT_CONTEXT, most or DEFAULT_CONTEXT), self.forward_tokens or 0)
        if most and context > most:
            raise InputError(f"This model takes at most {most:,} tokens, so the context cannot be {context:,}.")
        if (self.draft or self.lookup) and not anatomy.rewinds:
            raise InputError(
                f"A {anatomy.model_type} model cannot take back a token, so --draft and --lookup do not work."
            )
        tokens = self.forward_tokens
        workload = Workload(context, self.batch, tokens is not None, tokens, bool(self.draft), self.lookup)
        workload = replace(workload, constrained=self.constrained, served=self.served)
        return replace(workload, tuning=self.tuning, vision=self.measured_vision)


def parse_options(*, tuning: Tuning | None = None, degrees: Degrees | None = None, **keywords: Any) -> Options:
    """Checks all that can be checked without the model. It passes over keywords that are not about the model."""
    values = parsed(MODEL_OPTIONS, keywords)
    chosen = {name: value for name in vars(Recipe()) if (value := values.pop(name, None)) is not None}
    asked = Degrees(**{name: values.pop(name) for name in vars(Degrees())})
    limits, devices, recipe = values.pop("memory"), values.pop("device"), Recipe(**chosen)
    fit = Options(
        limits, devices, **values, recipe=recipe, tuning=tuning, degrees=degrees or asked, chosen=frozenset(chosen)
    )
    Workload(MAX_CONTEXT if fit.context is None else fit.context, fit.batch, chunk=fit.forward_tokens)
    if tuning and (fit.draft or fit.lookup or fit.forward_tokens or fit.vision or fit.cache_bits != "auto"):
        raise InputError("--draft, --lookup, --vision, --cache-bits and forward_tokens are not for training.")
    if tuning and tuning.task == "full" and isinstance(fit.bits, int):
        raise InputError("Quantized weights cannot be tuned in full. Leave out --bits, or use --task lora.")
    if fit.degrees.shard and not tuning:
        raise InputError("--shard is for training. To run a model that no rank can hold, use --tp or --pp.")
    if fit.force_adapter and fit.adapter is None:
        raise InputError("--force-adapter needs --adapter.")
    return fit


def parse_sampling(**keywords: Any) -> Sampling:
    check_keywords(SAMPLING_OPTIONS, keywords, "a sampling setting")
    return Sampling(**parsed(SAMPLING_OPTIONS, keywords))
