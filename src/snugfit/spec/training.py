"""The decisions that a plan makes for training, and the measurements behind them."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from typing import Literal

# On the device that computes, in the memory of an accelerator's host, or in a file.
Tier = Literal["device", "cpu", "disk"]
STATE_BYTES = 4  # of one master weight, gradient or moment
LEAST_LOSS_TOKENS = 32
ROUND_MICRO_BATCHES = 8  # per stage, that go through a pipeline before it drains. Each has its own buffers.


@dataclass(frozen=True)
class StageIO:
    """The hidden states that one block gives the next."""

    width: int
    dtype: str
    length: int  # of the tuple that they are first in, or 0 if they come alone


@dataclass(frozen=True)
class TrainingTrace:
    """Bytes of activations for one sequence that fills the context, in both passes."""

    carry_bytes: int  # alive between blocks: embeddings, masks and tables
    outer_bytes: int  # the most that the code around the blocks holds beyond that, without logits
    working_bytes: int  # the most that one block holds while it runs forward and backward
    burst_bytes: int  # the most that is allocated between two matmuls, freed or not
    inputs: Mapping[str, int]  # what a block keeps under activation checkpointing
    saved: Mapping[str, int]  # what it keeps otherwise
    loss_bytes: int  # for each position in a chunk of the loss
    stage_model: StageIO | None = None  # set if blocks pass on only hidden states, as a pipeline needs


@dataclass(frozen=True)
class StateTiers:
    """Where one tensor's float32 state is. A frozen tensor has only its weights."""

    weights: Tier = "device"
    gradient: Tier | None = "device"
    moments: Tier | None = "device"
    copied: bool = False  # its device keeps the weights too, in the dtype that it computes in


@dataclass(frozen=True)
class Training:
    dtype: str  # of activations
    micro_batch: int = 1  # a micro-batch has as many tokens as this many full sequences
    recomputed: frozenset[str] = frozenset()  # the blocks under activation checkpointing
    inputs: Tier = "device"  # where those blocks' inputs are kept
    loss_tokens: int = LEAST_LOSS_TOKENS  # positions whose logits exist at a time
    piece_weights: int = 2**21  # multiplied, moved and updated at a time
    state_tiers: Mapping[str, StateTiers] = field(default_factory=dict)  # by tensor; with LoRA, of the adapter on it
    burst_bytes: int = 0  # by which the host's heap may grow between two matmuls
    trained_count: int = 0  # of parameters
    host_bytes: int = 0  # of state and inputs that left the accelerators for the host's memory
    disk_bytes: int = 0  # the same, on disk

    def piece_rows(self, cols: int) -> int:
        return max(self.piece_weights // cols, 1)

    def offloaded(self, frozen: Set[Tier] = frozenset()) -> dict[str, list[str]]:
        """For each kind of state that is not all on the devices that compute, where else it is.

        `frozen` is where the weights of LoRA's base are.
        """
        state_tiers = self.state_tiers.values()
        kinds: dict[str, set[Tier | None]] = {
            "optimizer": {each.moments for each in state_tiers},
            "gradients": {each.gradient for each in state_tiers},
            "weights": {*frozen, *(each.weights for each in state_tiers if not each.copied)},
            "activations": {self.inputs},
        }
        away: dict[str, list[str]] = {
            kind: [tier for tier in ("cpu", "disk") if tier in tiers] for kind, tiers in kinds.items()
        }
        return {kind: tiers for kind, tiers in away.items() if tiers}
