"""The options that say how a model should fit."""

import os
from dataclasses import dataclass, field
from typing import Any

from snugfit.spec.anatomy import Anatomy
from snugfit.spec.errors import InputError
from snugfit.spec.hardware import Limits, parse_devices, parse_limits
from snugfit.spec.mesh import Degrees
from snugfit.spec.settings import DEFAULT_CONTEXT, MAX_CONTEXT, Bits, Recipe, Workload, parse_bits, parse_cache_bits
from snugfit.spec.tuning import Tuning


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
    draft: str | None = None  # a model that guesses tokens ahead
    lookup: bool = False  # guesses come from the text so far
    adapter: str | None = None  # a folder
    tuning: Tuning | None = None
    degrees: Degrees = field(default_factory=Degrees)
    revision: str | None = None  # a branch, tag or commit on the Hub
    force_adapter: bool = False  # it may have been trained on other weights
    chosen: frozenset[str] = frozenset()  # the settings of `recipe` that the user gave
    base_checksum: str | None = None  # of the quantized weights that the adapter learned on

    def workload(self, anatomy: Anatomy) -> Workload:
        most = anatomy.max_context
        context = self.context or max(min(DEFAULT_CONTEXT, most or DEFAULT_CONTEXT), self.forward_tokens or 0)
        if most and context > most:
            raise InputError(f"This model takes at most {most:,} tokens, so the context cannot be {context:,}.")
        if (self.draft or self.lookup) and not anatomy.rewinds:
            raise InputError(
                f"A {anatomy.model_type} model cannot take back a wrong guess, so --draft and --lookup do not work."
            )
        tokens = self.forward_tokens
        return Workload(
            context, self.batch, tokens is not None, tokens, bool(self.draft), self.lookup, tuning=self.tuning
        )


def parse_options(
    memory: str | int | None = None,
    device: object = "auto",
    bits: int | str | None = "auto",
    context: int | None = None,
    batch: int = 1,
    method: str | None = None,
    group_size: int | None = None,
    dtype: object = "auto",
    trust_remote_code: bool = False,
    *,
    forward_tokens: int | None = None,
    cache_bits: int | str | None = "auto",
    page_cache: bool | None = None,
    draft: str | os.PathLike[str] | None = None,
    lookup: bool = False,
    adapter: str | os.PathLike[str] | None = None,
    tuning: Tuning | None = None,
    degrees: Degrees | None = None,
    revision: str | None = None,
    force_adapter: bool = False,
) -> Options:
    """Checks all that can be checked without the model."""
    Workload(MAX_CONTEXT if context is None else context, batch, chunk=forward_tokens)
    if page_cache not in (None, True, False) or lookup not in (True, False):
        raise InputError("page_cache takes True, False or None, and lookup True or False.")
    if draft is not None and not (isinstance(draft, str | os.PathLike) and os.fspath(draft)):
        raise InputError("The draft must be a model's name or folder.")
    if adapter is not None and not (isinstance(adapter, str | os.PathLike) and os.fspath(adapter)):
        raise InputError("The adapter must be a folder.")
    if tuning and (draft or lookup or adapter or forward_tokens or parse_cache_bits(cache_bits) != "auto"):
        raise InputError("--draft, --lookup, --adapter, --cache-bits and forward_tokens are not for training.")
    if tuning and tuning.task == "full" and isinstance(parse_bits(bits), int):
        raise InputError("Quantized weights cannot be tuned in full. Leave out --bits, or use --task lora.")
    if degrees and degrees.shard and not tuning:
        raise InputError("--shard is for training. To run a model that no rank can hold, use --tp or --pp.")
    if (draft or lookup) and batch > 1:
        raise InputError("Guessing ahead works on one sequence at a time. Leave out --batch, or --draft and --lookup.")
    if revision is not None and not (isinstance(revision, str) and revision):
        raise InputError("The revision must be the name of a branch, tag or commit.")
    if force_adapter and adapter is None:
        raise InputError("--force-adapter needs --adapter.")
    given: dict[str, Any] = {"method": method, "group_size": group_size}
    chosen = {key: value for key, value in given.items() if value is not None}
    return Options(
        limits=parse_limits(memory),
        devices=parse_devices(device),
        bits=parse_bits(bits),
        context=context,
        batch=batch,
        recipe=Recipe(**chosen),
        dtype=str(dtype),
        trust_remote_code=trust_remote_code,
        forward_tokens=forward_tokens,
        cache_bits=parse_cache_bits(cache_bits),
        page_cache=page_cache,
        draft=None if draft is None else os.fspath(draft),
        lookup=lookup,
        adapter=None if adapter is None else os.fspath(adapter),
        tuning=tuning,
        degrees=degrees or Degrees(),
        revision=revision,
        force_adapter=bool(force_adapter),
        chosen=frozenset(chosen),
    )
