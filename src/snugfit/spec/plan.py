"""The plan: every decision about bits and placement, and the memory that follows."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from snugfit.spec.anatomy import Anatomy, Footprint, Param
from snugfit.spec.blocks import ring_tokens
from snugfit.spec.hardware import HOST, Hardware
from snugfit.spec.mesh import Mesh
from snugfit.spec.outlook import Alternative, FirstRun
from snugfit.spec.settings import MAX_DRAFT_TOKENS, Workload
from snugfit.spec.sizes import PAGE_BYTES, round_up
from snugfit.spec.training import Tier, Training


@dataclass(frozen=True)
class Memory:
    """Bytes of one device's peak, by use."""

    runtime: int = 0
    weights: int = 0
    cache: int = 0
    activations: int = 0
    logits: int = 0
    scratch: int = 0
    prefetch: int = 0
    graphs: int = 0  # what captured graphs keep for themselves
    draft: int = 0  # all that a draft model takes
    vision: int = 0  # the tower, and the images that it reads
    adapter: int = 0
    gradients: int = 0
    optimizer: int = 0  # its moments, and master weights that are not the ones computed with

    @property
    def total(self) -> int:
        return sum(vars(self).values())

    def __add__(self, other: "Memory") -> "Memory":
        return Memory(**{use: nbytes + getattr(other, use) for use, nbytes in vars(self).items()})


@dataclass(frozen=True)
class DevicePlan:
    name: str
    limit_bytes: int
    weight_bytes: int
    peak_bytes: int


@dataclass(frozen=True)
class AcceleratorPlan:
    """One accelerator's share of the work."""

    name: str
    limit_bytes: int
    memory: Memory
    blocks: tuple[str, ...]
    params: frozenset[str]  # that it computes with, whether it keeps them or not
    tile_weights: int  # unpacked at a time
    quantize_peak_bytes: int = 0  # 0 unless the quantizing is done here
    capped: bool = False  # its allocator is held to the limit

    @property
    def peak_bytes(self) -> int:
        return max(self.memory.total, self.quantize_peak_bytes)


@dataclass(frozen=True)
class Plan:
    """How a model will run within a limit. `to_dict()` is what `snugfit plan --json` prints."""

    anatomy: Anatomy  # with the scheme of every quantized tensor
    workload: Workload
    footprint: Footprint
    bits: float | None  # None: the checkpoint's own precision
    mixed: bool  # `bits` is a mean, to be shared out by sensitivity when the model is quantized
    streamed: frozenset[str]  # names of the matrices that stay on disk
    slots: int  # prefetch buffers that they stream through
    hardware: Hardware
    memory: Memory  # of the host, like the two peaks below
    quantize_peak_bytes: int  # 0 when nothing has to be quantized
    startup_peak_bytes: int  # before any weight is loaded
    tokens_per_second: float  # for each sequence, early in the context and without speculation; or trained on
    accelerators: tuple[AcceleratorPlan, ...] = ()  # in order of use, the idle ones last. Empty when the host computes.
    pinned: frozenset[str] = frozenset()  # names of the matrices that wait in the host's memory for an accelerator
    host_computes: bool = False  # with those, for a few tokens; for more they are streamed to the accelerator
    kept_experts: Mapping[str, int] = field(default_factory=dict)  # by streamed stack: experts kept in memory
    expert_slots: int = 0  # that experts which are not kept are read into, past the page cache
    page_cache: bool = True  # streamed weights are read through it, and a resident store is mapped from it
    kept_grids: bool = False  # scales and zero-points of streamed matrices stay in memory
    draft: "Plan | None" = None  # of the draft model, on the same device as the first blocks
    training: Training | None = None
    shares: tuple["Plan", ...] = ()  # with several ranks, for each stage the plan of its fullest rank
    kept: str = ""  # one of KEPT, if the weights have the codes of a quantized checkpoint
    reason: str = ""  # why this mesh was chosen
    problem: str = ""  # why it does not fit
    advice: tuple[str, ...] = ()
    first_run: FirstRun | None = None  # only `plan` gives these two
    choices: tuple[Alternative, ...] = ()

    @property
    def fits(self) -> bool:
        return not self.problem

    @property
    def mesh(self) -> Mesh:
        return self.workload.mesh

    @property
    def limit_bytes(self) -> int:
        """The host's."""
        return self.hardware.limit_bytes if self.hardware.host_known else self.peak_bytes

    @property
    def peak_bytes(self) -> int:
        """The host's."""
        return max(self.memory.total, self.quantize_peak_bytes, self.startup_peak_bytes)

    @property
    def devices(self) -> tuple[DevicePlan, ...]:
        """The accelerators, then the host, unless it is unknown and holds no weights."""
        found = [DevicePlan(s.name, s.limit_bytes, s.memory.weights, s.peak_bytes) for s in self.accelerators]
        if self.hardware.host_known or self.host_bytes:
            found.append(DevicePlan(HOST, self.limit_bytes, self.memory.weights, self.peak_bytes))
        return tuple(found)

    @property
    def accelerator_peaks(self) -> dict[str, int]:
        return {stage.name: stage.peak_bytes for stage in self.accelerators}

    @property
    def block_devices(self) -> dict[str, str]:
        """The accelerator of each block, by their names."""
        return {block: stage.name for stage in self.accelerators for block in stage.blocks}

    @property
    def offloaded(self) -> frozenset[str]:
        return self.streamed | self.pinned

    @property
    def hosted(self) -> frozenset[str]:
        return self.pinned if self.host_computes else frozenset()

    @property
    def disk_bytes(self) -> int:
        """Of the weights that stream, and of what training keeps there. With several hosts, of them all."""
        if self.shares:
            return sum(share.disk_bytes for share in self.shares) * self.mesh.tp * self.mesh.dp
        state = self.training.disk_bytes if self.training else 0
        return state + sum(self.away(p, p.nbytes) for p in self.anatomy.params if p.name in self.streamed)

    def away(self, param: Param, nbytes: int) -> int:
        """The part of `nbytes` of an offloaded matrix that is not kept in memory."""
        if self.kept_grids and param.cycled:
            return nbytes - param.grid_bytes
        return nbytes - nbytes * self.kept_experts.get(param.name, 0) // (param.experts or 1)

    def missed(self, param: Param, nbytes: int) -> int:
        """Of `nbytes` of an offloaded matrix that tokens use, how many must be fetched.

        The busiest experts are kept, so they are used more than their share. In the Granite mixture's routing, the
        miss rate is about the square of the share that is away: see benchmarks/routing.py.
        """
        away = self.away(param, nbytes)
        return self.away(param, away) if param.experts else away

    @property
    def speed_measured(self) -> bool:
        """Whether the forecast rests on a probe of this machine, and not on typical figures."""
        speeds = self.hardware.speeds
        computing = [device.speeds.measured for device in self.hardware.accelerators]
        computing += [speeds.measured] * (self.host_computes or not self.accelerators)
        return all(computing) and not self.shares and (speeds.disk_measured or not self.streamed)

    @property
    def compiled(self) -> bool:
        """Whether the CPU kernel runs the blocks and the experts that it knows, within transformers' forward."""
        return compiles(self.bits, self.hardware, self.workload)

    @property
    def fused(self) -> bool:
        """Whether that is all of every block."""
        return self.compiled and self.anatomy.fusable

    @property
    def obstacle(self) -> str:
        """Why the engine uses transformers' forward, and not the native runner. Empty if it uses that."""
        return native_obstacle(self.anatomy, self.hardware, self.workload)

    @property
    def native(self) -> bool:
        return not self.obstacle

    @property
    def captured(self) -> bool:
        """Whether the engine tries to decode by replaying graphs."""
        return captures(self.anatomy, self.hardware, self.workload)

    @property
    def graph_tokens(self) -> int:
        return graph_tokens(self.workload)

    @property
    def longest_span(self) -> int:
        """The most tokens of one sequence in one engine step."""
        return longest_span(self.workload, self.footprint)

    def ring_tokens(self, window: int) -> int:
        return ring_tokens(window, self.longest_span, self.workload.context)

    @property
    def cached_pairs(self) -> list[tuple[Param, Param]]:
        """The stacks on disk that the kernel reads through its expert cache."""
        usable = self.page_cache or self.expert_slots
        pairs = expert_pairs(self.anatomy) if self.compiled and usable else []
        return [pair for pair in pairs if all(stack.name in self.streamed for stack in pair)]

    @property
    def kv_tokens(self) -> int:
        """The size of the KV pool."""
        return self.workload.batch * self.workload.context

    @property
    def step_tokens(self) -> int:
        """The most tokens in one engine step, over all sequences."""
        return self.workload.batch * self.footprint.chunk

    @property
    def rewind_tokens(self) -> int:
        """How many tokens a full sliding-window layer can take back."""
        return min(MAX_DRAFT_TOKENS, self.footprint.chunk - 1)

    @property
    def recomputed(self) -> frozenset[str] | None:
        """The blocks that run again in the backward pass, or None if there is none."""
        return self.training.recomputed if self.training else None

    @property
    def pinned_bytes(self) -> int:
        return self.memory.weights if self.accelerators else 0

    @property
    def offloaded_state(self) -> dict[str, list[str]]:
        """In training, which of optimizer, gradients, weights and activations are away, and in which tiers."""
        tiers: dict[Tier, frozenset[str]] = {"cpu": self.pinned, "disk": self.streamed}
        return self.training.offloaded({tier for tier, names in tiers.items() if names}) if self.training else {}

    @property
    def host_bytes(self) -> int:
        """Weights and training state that the host keeps for accelerators."""
        return self.pinned_bytes + (self.training.host_bytes if self.training else 0)

    @property
    def streamed_bytes_per_token(self) -> int:
        offloaded = self.offloaded - self.hosted
        return sum(self.missed(p, self.anatomy.bytes_per_token(p)) for p in self.anatomy.params if p.name in offloaded)

    def holds_like(self, other: "Plan") -> bool:
        """Whether the weights have the same bits and places, and the KV cache the same precision."""

        def kept(each: Plan) -> object:
            return each.bits, each.mixed, each.kept, each.footprint.narrow, each.mesh, each.host_bytes, each.disk_bytes

        return kept(self) == kept(other)

    def refusal(self, model: str) -> str:
        return "\n".join([f"{model} does not fit. {self.problem}", *self.advice])

    def _rank(self, rank: int) -> dict[str, Any]:
        """Its figures are those of its stage's fullest rank."""
        place = self.mesh.place(rank)
        share = self.shares[place.stage]
        own, name = share.devices[0], self.accelerators[rank].name if self.accelerators else HOST
        figures = {"blocks": len(share.anatomy.blocks), "weight_bytes": own.weight_bytes, "peak_bytes": own.peak_bytes}
        return {"rank": rank, "device": name, **asdict(place), **figures}

    def to_dict(self) -> dict[str, Any]:
        details = {s.name: {"blocks": len(s.blocks), "memory_bytes": asdict(s.memory)} for s in self.accelerators}
        return {
            "fits": self.fits,
            "bits": self.bits,
            "kept": self.kept or None,
            "dtype": (self.training or self.anatomy).dtype,
            "cache_bits": 8 if self.footprint.narrow else None,
            "runner": None
            if self.training
            else "native"
            if self.native
            else "captured"
            if self.captured
            else "transformers",
            "runner_reason": None if self.training or self.captured else self.obstacle or None,
            "context": self.workload.context,
            "batch": self.workload.batch,
            "devices": [asdict(device) | details.get(device.name, {}) for device in self.devices],
            "memory_bytes": asdict(self.memory),
            "quantize_peak_bytes": self.quantize_peak_bytes,
            "startup_peak_bytes": self.startup_peak_bytes,
            "pinned_bytes": self.pinned_bytes,
            "host_computes": self.host_computes,
            "disk_bytes": self.disk_bytes,
            "streamed_bytes_per_token": self.streamed_bytes_per_token,
            "page_cache": self.page_cache,
            "draft": self.draft and {"bits": self.draft.bits, "weight_bytes": self.draft.anatomy.weight_bytes},
            "mesh": asdict(self.mesh) | {"hosts": self.hardware.hosts, "reason": self.reason or None},
            "ranks": [self._rank(rank) for rank in range(self.mesh.size if self.shares else 0)],
            "task": self.workload.tuning.task if self.workload.tuning else "infer",
            "training": self.training and _described(self.training, self.offloaded_state),
            "tokens_per_second": round(self.tokens_per_second, 3),
            "speed_measured": self.speed_measured,
            "problem": self.problem or None,
            "advice": list(self.advice),
            "first_run": self.first_run and asdict(self.first_run),
            "choices": [asdict(each) for each in self.choices],
        }


def compiles(bits: float | None, hardware: Hardware, workload: Workload) -> bool:
    alone = not workload.tuning and workload.mesh.tp == 1
    return alone and bits is not None and hardware.native_kernel and not hardware.accelerators


def captures(anatomy: Anatomy, hardware: Hardware, workload: Workload) -> bool:
    able = hardware.abilities is not None and hardware.abilities.captures
    formed = anatomy.graph_form == "spec" or (anatomy.graph_form == "static" and workload.mesh.pp == 1)
    return able and formed and not workload.tuning and not (workload.adapter and workload.adapter.has_experts)


def graph_tokens(workload: Workload) -> int:
    """The most in one captured step. A draft model takes two of a sequence, after all of its tokens were accepted."""
    return workload.batch * max(1 + workload.draft_tokens, 2)


def native_obstacle(anatomy: Anatomy, hardware: Hardware, workload: Workload) -> str:
    obstacles = (
        (workload.tuning, "it is trained"),
        (workload.mesh.pp > 1, "it is split into stages"),
        (hardware.accelerators, "its decode step cannot be captured on this accelerator"),
        (not hardware.native_kernel, "the CPU kernel is not built for this processor"),
    )
    return next((reason for present, reason in obstacles if present), anatomy.obstacle)


def longest_span(workload: Workload, footprint: Footprint) -> int:
    return max(workload.batch * footprint.chunk, 1 + MAX_DRAFT_TOKENS)


def expert_pairs(anatomy: Anatomy) -> list[tuple[Param, Param]]:
    """Those that are quantized."""
    stacks = {param.name: param for param in anatomy.params if param.experts and param.scheme}
    return [
        (stacks[first], stacks[second]) for first, second in anatomy.expert_pairs if {first, second} <= stacks.keys()
    ]


def expert_slot_bytes(pair: tuple[Param, Param]) -> int:
    """Room for one expert, with each of its parts in the whole pages that it may lie across in the file."""
    parts = (layout.nbytes // stack.experts for stack in pair for layout in stack.layouts().values())
    return sum(round_up(nbytes, PAGE_BYTES) + PAGE_BYTES for nbytes in parts)


def _described(training: Training, offloaded: dict[str, list[str]]) -> dict[str, Any]:
    return {
        "trained_parameters": training.trained_count,
        "micro_batch": training.micro_batch,
        "recomputed_blocks": len(training.recomputed),
        "loss_tokens": training.loss_tokens,
        "offloaded": offloaded,
        "host_bytes": training.host_bytes,
        "disk_bytes": training.disk_bytes,
    }
