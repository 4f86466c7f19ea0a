"""`snugfit plan`."""

from collections.abc import Sequence

import snugfit
from snugfit.cli import options, terminal
from snugfit.cli.startup import import_library
from snugfit.cli.summary import describe
from snugfit.planner.quantize_time import BRIEF_SECONDS, format_duration
from snugfit.spec.errors import DoesNotFitError
from snugfit.spec.outlook import Alternative, FirstRun
from snugfit.spec.sizes import format_size


def plan(keywords: options.Keywords, json: bool) -> None:
    """Show how a model would fit. Downloads no weights."""
    import_library()
    model, made = keywords["model"], snugfit.plan(**keywords)
    if json:
        terminal.show_json(made.to_dict())
    else:
        terminal.show(*describe(model, made), *_first_run(made.first_run), *_comparison(made.choices))
    if not (made.fits or any(each.fits for each in made.choices)):
        raise DoesNotFitError(made.refusal(model))


def _first_run(work: FirstRun | None) -> list[str]:
    if not (work and work.disk_bytes):
        return []
    steps = [f"downloads {format_size(work.download_bytes)}"] * bool(work.download_bytes)
    steps += [f"quantizes for about {format_duration(work.seconds)}"] * (work.seconds >= BRIEF_SECONDS)
    done = "".join(f"{step}, " for step in steps) + "and " * bool(steps)
    return [f"The first run {done}takes {format_size(work.disk_bytes)} of disk."]


def _comparison(choices: Sequence[Alternative]) -> list[str]:
    if not choices:
        return []
    head = "--bits", "Fits", "Weights", "Offloaded", "Tokens/s", "Longest context", "Typical KL"
    note = (
        "The KL divergence is typical of a small model, and was not measured on this one. `snugfit eval` measures it."
    )
    return ["", *terminal.table([head, *map(_row, choices)], "<<><>>>"), note]


def _row(choice: Alternative) -> tuple[str, ...]:
    away = {"host": choice.host_bytes, "disk": choice.disk_bytes}
    places = ", ".join(f"{format_size(nbytes)} on {place}" for place, nbytes in away.items() if nbytes) or "none"
    figures = (places, f"{choice.tokens_per_second:.3g}", f"{choice.longest_context:,}") if choice.fits else ("",) * 3
    error = "" if choice.typical_kl is None else f"{choice.typical_kl:g}"
    return choice.option, "yes" if choice.fits else "no", format_size(choice.weight_bytes), *figures, error
