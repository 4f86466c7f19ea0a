"""What to train and how. Each setting is checked once, here."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path
from statistics import mode

from snugfit.spec.anatomy import OUTER, Anatomy, Param
from snugfit.spec.checks import check_choice, check_count, check_number
from snugfit.spec.errors import InputError

TASKS = ("lora", "full")
OBJECTIVES = ("auto", "sft", "dpo", "kto")
OFFLOADS = ("auto", "none", "cpu", "disk")
SCHEDULES = ("cosine", "linear", "constant")
DEFAULT_BATCH = 8
DEFAULT_RATES, PREFERENCE_RATES = {"lora": 2e-4, "full": 2e-5}, {"lora": 2e-5, "full": 1e-6}
DEFAULT_BETA = 0.1
ALL_LINEAR = "all-linear"  # in --targets, as in PEFT: what gets an adapter by default
MAX_RANK = 4096
MAX_STEPS = 10**9
# In a run's output folder.
CHECKPOINTS_FOLDER, RUN_FILE, ADAPTER_WEIGHTS = "checkpoints", "training.json", "adapter_model.safetensors"

Patterns = str | Iterable[str] | None  # a string is comma-separated


@dataclass(frozen=True)
class Lora:
    """One layer of an adapter: W + scale * B @ A. A stack has an A and a B for each expert."""

    key: str  # in a stored adapter's file, up to `.lora_A.weight`
    rank: int
    scale: float
    # These follow from the file and the model, so they are no part of an adapter's fingerprint.
    dora: bool = field(default=False, repr=False)  # each row of that sum is scaled to a length of its own
    stacked: bool = field(default=False, repr=False)
    swapped: bool = field(default=False, repr=False)  # the file has the halves of the transposed update

    @property
    def alpha(self) -> float:
        """PEFT's lora_alpha, without the rounding that dividing it by the rank left."""
        return float(f"{self.rank * self.scale:.15g}")

    def count(self, param: Param) -> int:
        """Of its weights."""
        return (param.experts or 1) * self.rank * (param.rows + param.cols) + self.dora * param.rows


@dataclass(frozen=True)
class Override:
    """Other values for one of the model's tensors. Its parts apply in this order."""

    base: str  # the base model's name for it, which is the embedding's if the adapter unties the head
    saved: str = ""  # the key of values that take the place of the base's
    lora: Lora | None = None  # on an embedding
    token_rows: str = ""  # the key of rows that take the place of those of `tokens`
    tokens: tuple[int, ...] = ()


@dataclass(frozen=True)
class Adapter:
    path: Path  # of its weights
    layers: Mapping[str, Lora]  # by the name of the tensor that each adds to
    overrides: Mapping[str, Override] = field(default_factory=dict)  # by name too. Layers add to these.
    adapts_towers: bool = False  # it also changes parts that text never passes through

    def changes(self, name: str) -> bool:
        return name in self.layers or name in self.overrides

    @property
    def has_experts(self) -> bool:
        return any(layer.stacked for layer in self.layers.values())


@dataclass(frozen=True)
class Earlier:
    """What the plan of a run chose, and keeps when the run resumes: always the bits, and the rest if it fits."""

    bits: float | None
    mixed: bool
    micro_batch: int
    loss_tokens: int
    kept: str = ""


@dataclass(frozen=True)
class Tuning:
    """The training settings that memory depends on."""

    task: str = "lora"
    rank: int = 16
    alpha: float = 32.0
    dropout: float = 0.0  # of the adapters' inputs
    targets: tuple[str, ...] = ()  # patterns of the linear layers to adapt; empty for all in the blocks
    freeze: tuple[str, ...] = ()  # patterns of the tensors to leave alone
    offload: str = "auto"
    micro_batch: int | None = None  # None leaves it to the plan
    recompute: bool | None = None  # activation checkpointing of all blocks or none; None for the fewest
    objective: str = "sft"  # auto until the data is read
    pack: bool | None = None  # None for every model that can
    dora: bool = False
    router_loss: float = 0.0  # the weight of a mixture's load-balancing loss
    start: tuple[tuple[str, Lora], ...] = ()  # the layers of the adapter that it continues, by their tensors' names
    dtype: str = "float32"  # of activations, set once the devices are known
    earlier: Earlier | None = None
    names: frozenset[str] | None = None  # what the patterns match in the whole model, for a rank that has less
    piece_weights: int | None = None  # for ranks that must agree on it

    def __post_init__(self) -> None:
        check_choice("task", self.task, TASKS)
        check_choice("objective", self.objective, OBJECTIVES)
        check_choice("offload", self.offload, OFFLOADS)
        check_count("rank", self.rank, 1, MAX_RANK)
        check_number("alpha", self.alpha, 1e-6, 1e6)
        check_number("dropout", self.dropout, 0, 0.99)
        check_number("router-loss", self.router_loss, 0, 100)
        if self.micro_batch is not None:
            check_count("micro-batch", self.micro_batch, 1, 2**16)
        for name in ("recompute", "pack"):
            if getattr(self, name) not in (None, True, False):
                raise InputError(f"{name} takes True, False or None.")
        if self.task == "full" and (self.targets or self.dropout or self.dora):
            raise InputError(
                "--targets, --dropout and --dora are for --task lora. To leave tensors alone, use --freeze."
            )

    def for_trace(self) -> "Tuning":
        """A copy with only the settings that activations depend on, for the training trace."""
        least = Tuning(self.task, self.rank, 1, self.dropout, self.targets, self.freeze)
        least = replace(least, router_loss=float(bool(self.router_loss)))
        return replace(least, pack=self.pack, dora=self.dora, start=self.start, dtype=self.dtype)

    def continuing(self, adapter: Adapter, anatomy: Anatomy) -> "Tuning":
        """With the layers, ranks and scales of `adapter`."""
        if self.start:
            return self
        if (self.task, self.rank, self.alpha) != ("lora", Tuning.rank, Tuning.alpha) or self.targets or self.freeze:
            raise InputError("An adapter goes on as it is. Leave out --task, --rank, --alpha, --targets and --freeze.")
        offered = {param.name for param in anatomy.matrices if param.experts} | {p.name for p in _linears(anatomy)}
        if others := [*adapter.overrides, *(name for name in adapter.layers if name not in offered)]:
            raise InputError(
                f"{adapter.path.parent} adapts {others[0]}, which snugfit runs but does not train. "
                "Merge it with `snugfit export --format hf`, and train on that."
            )
        rank, alpha, dora = mode((layer.rank, layer.alpha, layer.dora) for layer in adapter.layers.values())
        if self.dora and not dora:
            raise InputError(f"{adapter.path.parent} is plain LoRA, and goes on as that. Leave out --dora.")
        return replace(self, rank=rank, alpha=alpha, dora=dora, start=(*adapter.layers.items(),))

    def layers(self, anatomy: Anatomy) -> dict[str, Lora]:
        """The adapter that it trains."""
        start, trained = dict(self.start), self.trained(anatomy) if self.task == "lora" else ()
        new = {p.name: Lora("", self.rank, self.alpha / self.rank, self.dora, bool(p.experts)) for p in trained}
        return {name: start.get(name, layer) for name, layer in new.items()}

    @property
    def sequences(self) -> int:
        """Of one example, that go through the model together."""
        return 2 if self.objective == "dpo" else 1

    def packs(self, anatomy: Anatomy) -> bool:
        """Examples can share a row if the model's parts are known, and only attention mixes its tokens."""
        able = anatomy.rewinds and not (anatomy.obstacle or anatomy.rotates_by_length)
        if self.pack and not able:
            raise InputError(
                f"In a {anatomy.model_type} model, packed examples might affect each other. Leave out --pack."
            )
        return able and self.pack is not False

    def trained(self, anatomy: Anatomy) -> tuple[Param, ...]:
        """The matrices that get an adapter, or the tensors that change."""
        if self.names is not None:
            return tuple(param for param in anatomy.params if param.name in self.names)
        if self.task == "full":
            offered = [p for p in anatomy.params if p.name not in anatomy.buffers and "float" in p.dtype]
            chosen = {param.name for param in offered}
        else:
            chosen = {name for name, _ in self.start} or _targeted(anatomy, self.targets)
            names = chosen | {param.name for param in _linears(anatomy)}
            offered = [param for param in anatomy.matrices if param.name in names]
        chosen -= _matching(offered, self.freeze, "--freeze")
        if not chosen:
            raise InputError(f"There is nothing to train in this {anatomy.model_type} model with these options.")
        if (self.dropout or self.dora) and any(param.experts and param.name in chosen for param in offered):
            raise InputError("PEFT has neither dropout nor DoRA on stacked experts. Leave out --dropout and --dora.")
        return tuple(param for param in offered if param.name in chosen)


@dataclass(frozen=True)
class Schedule:
    """How long a run is, and its optimizer's settings. They may change when it resumes."""

    steps: int | None
    epochs: float | None  # with neither, one epoch
    lr: float
    schedule: str = "cosine"
    warmup: float = 0.03  # a share of the steps, or from 1 up their count
    weight_decay: float = 0.0
    clip: float = 1.0  # the gradient's largest norm; 0 for any

    def __post_init__(self) -> None:
        if self.steps is not None and self.epochs is not None:
            raise InputError("Give either --steps or --epochs, not both.")
        if self.steps is not None:
            check_count("steps", self.steps, 1, MAX_STEPS)
        if self.epochs is not None:
            check_number("epochs", self.epochs, 1e-6, 10**6)
        check_number("lr", self.lr, 1e-12, 1e6)
        check_choice("schedule", self.schedule, SCHEDULES)
        check_number("warmup", self.warmup, 0, MAX_STEPS)
        check_number("weight-decay", self.weight_decay, 0, 100)
        check_number("clip", self.clip, 0, 1e12)

    def rate(self, step: int, steps: int) -> float:
        """For step 1 to `steps`. It is never 0, so that no step is wasted."""
        rising = min(math.ceil(self.warmup * steps if self.warmup < 1 else self.warmup), steps)
        if step <= rising:
            return self.lr * step / rising
        done = (step - rising - 1) / (steps - rising)
        shares = {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "constant": 1}
        return self.lr * shares[self.schedule]


def parse_tuning(
    task: str,
    rank: int,
    alpha: float | None,
    dropout: float,
    targets: Patterns,
    freeze: Patterns,
    offload: str,
    micro_batch: int | None,
    recompute: bool | None,
    objective: str,
    pack: bool | None,
    dora: bool,
) -> Tuning:
    check_count("rank", rank, 1, MAX_RANK)
    scaled = 2 * rank if alpha is None else alpha
    patterns = _patterns(targets), _patterns(freeze)
    return Tuning(task, rank, scaled, dropout, *patterns, offload, micro_batch, recompute, objective, pack, bool(dora))


def _patterns(patterns: Patterns) -> tuple[str, ...]:
    items = patterns.split(",") if isinstance(patterns, str) else patterns or ()
    return tuple(pattern for item in items if (pattern := str(item).strip()))


def _linears(anatomy: Anatomy) -> list[Param]:
    return [param for param in anatomy.matrices if param.name in anatomy.linears and param.unit != OUTER]


def _targeted(anatomy: Anatomy, patterns: Sequence[str]) -> set[str]:
    """Stacked experts are most of a mixture, so only a pattern that says `experts` takes them in."""
    linears, found = _linears(anatomy), set()
    for pattern in patterns or [ALL_LINEAR]:
        offered = linears + [param for param in anatomy.matrices if param.experts and "experts" in pattern]
        found |= {p.name for p in linears} if pattern == ALL_LINEAR else _matching(offered, [pattern], "--targets")
    return found


def _matching(params: Sequence[Param], patterns: Sequence[str], option: str) -> set[str]:
    """A pattern is any run of whole parts of a dotted name, with * for anything."""
    found = set()
    for pattern in patterns:
        names = {param.name for param in params if fnmatchcase(f".{param.name}.", f"*.{pattern}.*")}
        if not names:
            kinds = dict.fromkeys(param.name.removesuffix(".weight").rpartition(".")[2] for param in params)
            raise InputError(f"{option} {pattern[:80]} matches nothing. This model has {', '.join(kinds) or 'none'}.")
        found |= names
    return found
