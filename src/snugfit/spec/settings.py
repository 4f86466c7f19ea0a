"""What the user asks for: the work to plan, and how to quantize. Each is checked once, here."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from snugfit.spec.checks import check_choice, check_count, check_number
from snugfit.spec.errors import InputError
from snugfit.spec.hardware import Abilities
from snugfit.spec.mesh import Mesh, Place
from snugfit.spec.scheme import WIDTHS, Scheme, compact
from snugfit.spec.tuning import Adapter, Tuning
from snugfit.spec.vision import Vision

METHODS = ("default", "best", "hqq", "rtn")
AFFINE, COMPACT = "affine", "compact"
LAYOUTS = ("auto", COMPACT, AFFINE)
DTYPES = ("auto", "float32", "bfloat16", "float16")
DEFAULT_CONTEXT = 2048
MAX_CONTEXT = 2**24
MAX_BATCH = 2**16
MAX_THREADS = 1024
SENSITIVITY_WINDOWS, SENSITIVITY_WINDOW = 12, 128  # windows, and tokens in each
SENSITIVITY_LOGITS = 2**21  # values in one window's logits, unless that leaves under 16 positions
GPTQ_PANEL_COLS = 3072  # `best` has the whole Hessian within runs of this many columns

MAX_DRAFT_TOKENS = 15  # verified in one forward pass, beside the token that is known
MAX_STOPS, MAX_STOP_CHARS = 64, 1000
MAX_LOGPROBS = 20
TOOL_CHOICES = ("auto", "none", "required")
REASONING_EFFORTS = ("minimal", "low", "medium", "high", "xhigh")
_RANGES: tuple[tuple[str, Any, Any, int], ...] = (
    ("top_k", check_count, 0, MAX_CONTEXT),
    ("min_p", check_number, 0, 1),
    ("repetition_penalty", check_number, 0.01, 100),
    ("presence_penalty", check_number, -2, 2),
    ("frequency_penalty", check_number, -2, 2),
    ("logprobs", check_count, 0, MAX_LOGPROBS),
)


@dataclass(frozen=True)
class Mixed:
    """Widths that differ by layer, shared out by sensitivity."""

    mean: float


# For a checkpoint that is quantized already: its own codes, with its dense matrices as they are, or at 8 bits.
KEEP, KEEP_8 = KEPT = "keep", "keep-8"
Bits = int | Mixed | str  # a word is auto, none or one of KEPT


@dataclass(frozen=True)
class Workload:
    context: int  # tokens in each sequence, prompt and answer together
    batch: int = 1
    all_logits: bool = False  # for every token of a forward pass, not only the last
    chunk: int | None = None  # tokens of each sequence in one forward pass; None leaves it to the plan
    draft: bool = False  # speculative decoding with a draft model
    lookup: bool = False  # speculative decoding by prompt lookup
    adapter: Adapter | None = None  # to run with
    tuning: Tuning | None = None  # to train, with `batch` examples a step
    mesh: Mesh = field(default_factory=Mesh)
    place: Place | None = None  # if this is the work of one rank
    constrained: bool = False  # answers may be held to a grammar
    served: bool = False  # requests come over HTTP
    vision: Vision | None = None  # prompts may have images

    def __post_init__(self) -> None:
        check_count("context", self.context, 2, MAX_CONTEXT)
        check_count("batch", self.batch, 1, MAX_BATCH)
        if self.chunk is not None:
            check_count("forward_tokens", self.chunk, 1, self.context)

    @property
    def draft_tokens(self) -> int:
        return min(MAX_DRAFT_TOKENS, (self.chunk or self.context) - 1) if self.draft or self.lookup else 0


@dataclass(frozen=True)
class Recipe:
    """How to quantize, apart from the widths."""

    method: str = "default"
    group_size: int = 64
    layout: str = "auto"
    widths: tuple[int, ...] | None = None  # that `--bits auto` may mix; empty for any. None leaves that to the device.

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise InputError(f"Unknown method {self.method!r}. Choose {', '.join(METHODS)}.")
        check_choice("layout", self.layout, LAYOUTS)
        if self.layout == COMPACT and not self.calibrated:
            raise InputError(f"The {self.method} method has only the affine layout. Choose default or best.")
        Scheme(WIDTHS[0], self.group_size)

    @property
    def compact(self) -> bool:
        return self.calibrated and self.layout != AFFINE

    def on(self, abilities: Abilities | None) -> "Recipe":
        """For work on such an accelerator, or on the host. Accelerators are fastest in the affine layout."""
        if abilities is None:
            return self
        widths = abilities.widths * (abilities.widths != WIDTHS) if self.widths is None else self.widths
        return replace(self, layout=AFFINE if self.layout == "auto" else self.layout, widths=widths)

    @property
    def settings(self) -> dict[str, Any]:
        """As manifests and runs record it. One that names no layout is affine."""
        given = {"layout": self.compact and COMPACT, "widths": list(self.widths or ())}
        return {"method": self.method, "group_size": self.group_size} | {key: v for key, v in given.items() if v}

    def like(self, recorded: Mapping[str, Any]) -> "Recipe":
        """With the layout and the widths of those `settings`, unless they have been chosen."""
        layout = recorded.get("layout", AFFINE) if self.compact and self.layout == "auto" else self.layout
        return replace(
            self, layout=layout, widths=tuple(recorded.get("widths", ())) if self.widths is None else self.widths
        )

    @property
    def calibrated(self) -> bool:
        return self.method in ("default", "best")

    def corrects(self, bits: float | None) -> bool:
        """Whether layers undo earlier layers' errors. With more bits those are lost in the activations' rounding."""
        return self.method == "best" and bits is not None and bits < 6

    @property
    def window_count(self) -> int:
        """How many windows of calibration text are used. The methods that need none use it to measure sensitivity."""
        return 28 if self.method == "best" else 16

    def window_tokens(self, max_context: int | None) -> int:
        tokens = 512 if self.method == "best" else 256
        return min(tokens, max_context or tokens)

    def scheme(self, bits: int) -> Scheme:
        if self.compact:
            return compact(bits, self.group_size)
        return Scheme(bits, self.group_size, float_zeros=self.method == "hqq", channel_scales=self.calibrated)


@dataclass(frozen=True)
class Sampling:
    """How to pick tokens. None leaves a setting to the model's own generation config."""

    max_new_tokens: int | None = None  # None: until the model stops or the context is full
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    ignore_eos: bool = False
    stop: tuple[str, ...] = ()  # the answer ends before any of these
    top_k: int | None = None  # 0 for all tokens
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None  # subtracted from the logit of each token that the answer has already
    frequency_penalty: float | None = None  # the same, for each time that it has it
    logit_bias: tuple[tuple[int, float], ...] = ()  # (token, what is added to its logit)
    logprobs: int | None = None  # report each token's log-probability, and those of so many likeliest ones
    json_schema: str | None = None  # as text
    thinking: bool | None = None
    reasoning_effort: str | None = None
    tool_choice: str | tuple[str, ...] = "auto"  # one of TOOL_CHOICES, or the name of the tool to call
    parallel_tool_calls: bool = True

    def __post_init__(self) -> None:
        if len(self.stop) > MAX_STOPS or not all(
            isinstance(s, str) and 0 < len(s) <= MAX_STOP_CHARS for s in self.stop
        ):
            raise InputError(f"stop takes up to {MAX_STOPS} strings, each of 1 to {MAX_STOP_CHARS:,} characters.")
        if self.max_new_tokens is not None:
            check_count("max-new-tokens", self.max_new_tokens, 1, MAX_CONTEXT)
        if self.seed is not None:
            check_count("seed", self.seed, 0, 2**63 - 1)
        if self.temperature is not None and not 0 <= self.temperature <= 1000:
            raise InputError(f"temperature must be from 0 (greedy) to 1,000, not {self.temperature}.")
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise InputError(f"top-p must be above 0 and at most 1, not {self.top_p}.")
        for name, check, least, most in _RANGES:
            if (value := getattr(self, name)) is not None:
                check(name, value, least, most)
        for token, bias in self.logit_bias:
            check_count("A token in logit_bias", token, 0, MAX_CONTEXT)
            check_number("A value in logit_bias", bias, -100, 100)
        if self.reasoning_effort is not None:
            check_choice("reasoning_effort", self.reasoning_effort, REASONING_EFFORTS)


def parse_bits(bits: int | str | None) -> Bits:
    word = str(bits).strip().lower()
    if word in ("auto", "none", *KEPT):
        return word
    if word not in map(str, WIDTHS):
        raise InputError(f"{word[:40]!r} is not a choice of bits. Choose auto, none, keep, keep-8, 2, 3, 4, 5, 6 or 8.")
    return int(word)


def parse_cache_bits(bits: int | str | None) -> Bits:
    if str(bits).strip().lower() not in ("auto", "none", "8"):
        raise InputError(f"{str(bits)[:40]!r} is not a choice of bits for the cache. Choose auto, none or 8.")
    return parse_bits(bits)


def parse_threads(threads: int | None) -> int | None:
    if threads is not None:
        check_count("threads", threads, 1, MAX_THREADS)
    return threads


def parse_width(bits: int | str) -> int:
    if str(bits).strip() not in map(str, WIDTHS):
        raise InputError(f"Cannot quantize to {str(bits)[:40]!r} bits. Choose 2, 3, 4, 5, 6 or 8.")
    return int(bits)


def parse_tool_choice(choice: Any) -> str | tuple[str, ...]:
    """One of TOOL_CHOICES, or OpenAI's object that names a function."""
    function = choice.get("function") if isinstance(choice, Mapping) else None
    if isinstance(function, Mapping) and isinstance(function.get("name"), str):
        return (function["name"],)
    check_choice("tool_choice", choice, TOOL_CHOICES)
    return str(choice)


def parse_logit_bias(biases: Any) -> tuple[tuple[int, float], ...]:
    """Its tokens may be in text, as keys are in JSON."""
    if not isinstance(biases, Mapping | None):
        raise InputError(f"logit_bias must map tokens to numbers, not {biases!r:.60}.")
    tokens = (int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 10 else key for key in biases or ())
    return tuple(zip(tokens, (biases or {}).values(), strict=True))
