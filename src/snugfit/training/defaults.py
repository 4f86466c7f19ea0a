"""The length and the rate of a run whose command names neither steps nor epochs, and a word on how it went."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from snugfit.spec.anatomy import Anatomy
from snugfit.spec.tuning import DEFAULT_RATES, PREFERENCE_RATES, Tuning
from snugfit.training.checkpoints import Position
from snugfit.training.tokens import DataReport

ENOUGH_STEPS, ENOUGH_TOKENS, MOST_EPOCHS, MOST_PREFERENCE_EPOCHS = 60, 100_000, 20, 3
USUAL_EXAMPLES, USUAL_WIDTH, MOST_BOOST = 1000, 4096, 5  # the usual rate suits those. With less of both, it is higher.
HOLDING_EXAMPLES, HELD_SHARE, MOST_HELD = 200, 20, 64  # from so many on, one in twenty is held out
NOTABLE = 1.02  # a ratio of two losses


@dataclass(frozen=True)
class Defaults:
    """A run records them, and keeps them when it resumes."""

    lr: float
    epochs: int | None = None  # None unless they were chosen from the data
    held_out: int = 0  # examples


def usual_defaults(tuning: Tuning) -> Defaults:
    return Defaults((DEFAULT_RATES if tuning.objective == "sft" else PREFERENCE_RATES)[tuning.task])


def chosen_defaults(tuning: Tuning, anatomy: Anatomy, data: DataReport, batch: int, holds_out: bool) -> Defaults:
    """Little data is seen more often, and a small model learns it at a higher rate."""
    rate, plain = usual_defaults(tuning).lr, tuning.objective == "sft"
    wanted = min(ENOUGH_STEPS * batch / data.examples, ENOUGH_TOKENS / data.tokens)
    epochs = max(min(round(wanted), MOST_EPOCHS if plain else MOST_PREFERENCE_EPOCHS), 1)
    width = min(param.cols for param in anatomy.matrices if param.role in ("embedding", "head"))
    boost = min(math.sqrt(USUAL_EXAMPLES / data.examples), USUAL_WIDTH / width, MOST_BOOST) if epochs > 1 else 1
    held = min(data.examples // HELD_SHARE, MOST_HELD) * (holds_out and data.examples >= HOLDING_EXAMPLES)
    return Defaults(float(f"{rate * max(boost, 1):.2g}"), epochs, held)


def advice(losses: Sequence[float], held_out: Sequence[float], position: Position) -> list[str]:
    """From the losses in training and on the held-out examples, each in the order of their steps."""
    first, quarter = position.initial_eval_loss, max(len(losses) // 4, 1)
    little = "Little was learned: the {} went from {:.3f} to {:.3f}. Try more --epochs, or a higher --lr."
    if first is None or not held_out:
        start, end = fmean(losses[:quarter]), fmean(losses[-quarter:])
        return [little.format("loss", start, end)] * (end * NOTABLE > start)
    if held_out[-1] > NOTABLE * (least := min(first, *held_out)):
        return [
            f"The run overfitted: its held-out loss was {least:.3f} at best, and {held_out[-1]:.3f} at the end. "
            "More data helps most. Else try fewer --epochs, or a lower --lr."
        ]
    return [little.format("held-out loss", first, least)] * (least * NOTABLE > first)
