"""Training metrics: a line for each step in metrics.jsonl, TensorBoard's events, and a plot of the loss."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from snugfit.io.text import write_text
from snugfit.spec.errors import InputError

METRICS_FILE, PLOT_FILE, EVENTS_FOLDER = "metrics.jsonl", "loss.svg", "tensorboard"
WIDTH, HEIGHT, MARGIN = 720, 360, 56  # pixels
Curve = list[tuple[float, float]]  # steps and losses


def summary_writer() -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError as error:
        raise InputError("--tensorboard needs TensorBoard: pip install 'snugfit[tensorboard]'.") from error
    return SummaryWriter


class Metrics:
    """Appends after `step`. Lines that a killed run wrote beyond it are dropped."""

    def __init__(self, folder: Path, step: int, tensorboard: bool) -> None:
        kept = 0
        for line, entry in _entries(folder):
            if entry["step"] > step:
                break
            kept += len(line)
        self._file = (folder / METRICS_FILE).open("ab", buffering=0)
        self._file.truncate(kept)
        self._events = summary_writer()(folder / EVENTS_FOLDER, purge_step=step + 1) if tensorboard else None

    def add(self, entry: Mapping[str, float]) -> None:
        self._file.write(json.dumps(entry).encode() + b"\n")
        for name in entry.keys() - {"step"} if self._events else ():
            self._events.add_scalar(name, entry[name], entry["step"])  # type: ignore[union-attr]

    def close(self) -> None:
        self._file.close()
        if self._events:
            self._events.close()


def _entries(folder: Path) -> Iterator[tuple[bytes, dict[str, Any]]]:
    if not (folder / METRICS_FILE).exists():
        return
    with (folder / METRICS_FILE).open("rb") as file:
        for line in file:
            try:
                entry = json.loads(line)
            except ValueError:
                return
            if not line.endswith(b"\n") or not isinstance(entry, dict) or type(entry.get("step")) is not int:
                return
            yield line, entry


def curve(folder: Path, key: str, steps: int, points: int) -> Curve:
    """At most `points`, each the mean over a run of the `steps`."""
    found: Curve = []
    held: Curve = []
    for _, entry in _entries(folder):
        held += [(entry["step"], entry[key])] if key in entry else []
        if held and (entry["step"] * points // steps > (entry["step"] - 1) * points // steps):
            found.append((fmean(step for step, _ in held), fmean(loss for _, loss in held)))
            held = []
    return found


def write_plot(folder: Path, steps: int, initial_eval_loss: float | None) -> None:
    """Drawn here, since importing a plotting library would take tens of MiB of the limit."""
    start: Curve = [] if initial_eval_loss is None else [(0, initial_eval_loss)]
    curves = {
        ("training", "#1f77b4"): curve(folder, "loss", steps, WIDTH // 2),
        ("held out", "#d62728"): start + curve(folder, "eval_loss", steps, WIDTH // 2),
    }
    losses = [loss for points in curves.values() for _, loss in points] or [0.0]
    low, span = min(losses), (max(losses) - min(losses)) or 1.0

    def at(step: float, loss: float) -> tuple[int, int]:
        x, y = step / steps * (WIDTH - 2 * MARGIN), (loss - low) / span * (HEIGHT - 2 * MARGIN)
        return round(MARGIN + x), round(HEIGHT - MARGIN - y)

    parts = [f'<rect width="{WIDTH}" height="{HEIGHT}" fill="white"/>', _label(WIDTH // 2, HEIGHT - 12, "step")]
    for share in (0, 0.25, 0.5, 0.75, 1):
        x, y = at(round(share * steps), low + share * span)
        parts.append(_line([(MARGIN, y), (WIDTH - MARGIN, y)], "#dddddd"))
        parts += [
            _label(MARGIN // 2, y + 4, f"{low + share * span:.3g}"),
            _label(x, HEIGHT - 32, f"{round(share * steps):,}"),
        ]
    for index, ((name, color), points) in enumerate(curves.items()):
        if points:
            parts += [
                _line([at(*point) for point in points], color),
                _label(120 + 120 * index, 28, f"{name} loss", color),
            ]
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" style="font: 13px sans-serif">'
    write_text(folder / PLOT_FILE, "\n".join([opening, *parts, "</svg>\n"]))


def _line(points: Sequence[tuple[int, int]], color: str) -> str:
    listed = " ".join(f"{x},{y}" for x, y in (points[0], *points))  # so that a single point shows as a dot
    return f'<polyline points="{listed}" fill="none" stroke="{color}" stroke-width="2" stroke-linecap="round"/>'


def _label(x: int, y: int, text: str, color: str = "#333333") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="middle" fill="{color}">{text}</text>'
