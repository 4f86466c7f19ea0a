"""The README.md beside a run's result: a model card that the Hub reads, with the base, the data and the settings."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from snugfit.io.paths import shareable_name
from snugfit.io.text import write_text
from snugfit.training.tokens import DataReport

CARD_FILE = "README.md"
_MARK = "<!-- snugfit rewrites this file when the run goes on, unless this line is removed. -->"
_PRIVATE = ("weights", "data", "adapter")  # digests, which say nothing to a reader


def write_card(folder: Path, base: str, record: Mapping[str, Any], data: DataReport) -> None:
    """`base` is a name on the Hub, or starts with a dot. `record` is the finished run's."""
    if (path := folder / CARD_FILE).exists() and _MARK not in path.read_text("utf-8", "replace"):
        return
    identity, lora, dataset = record["identity"], record["identity"]["task"] == "lora", record.get("dataset")
    header = {
        "library_name": "peft" if lora else "transformers",
        "pipeline_tag": "text-generation",
        "base_model": None if base.startswith(".") else base.partition(":")[0],
        "datasets": dataset and [dataset.partition("@")[0]],
        "tags": ["snugfit", data.objective, *["lora"] * lora],
    }
    settings = {key: value for key, value in identity.items() if key not in _PRIVATE} | record["course"]
    settings |= {"bits of the base": record["plan"]["bits"], "commit of the base": record.get("commit")}
    figures = {key: value for key, value in record["result"].items() if key != "advice"}
    source = dataset or shareable_name(str(Path(data.name).absolute()))
    sections = [
        f"---\n{yaml.safe_dump({key: value for key, value in header.items() if value})}---\n{_MARK}",
        f"# {folder.name}",
        f"{'A LoRA adapter for' if lora else 'A fine-tune of'} `{base}`, trained by {data.objective.upper()} on "
        f"{data.examples:,} examples ({data.tokens:,} tokens) from `{source}`.",
        "`snugfit run` takes this folder as its model.",
        _table("Setting", settings),
        _table("Result", figures),
    ]
    write_text(path, "\n\n".join(sections) + "\n")


def _table(title: str, values: Mapping[str, Any]) -> str:
    def shown(value: Any) -> str:
        if isinstance(value, list):
            return ", ".join(map(shown, value))
        return f"{value:.4g}" if isinstance(value, float) else str(value)

    rows = (f"| {key} | {shown(value)} |" for key, value in values.items() if value not in (None, []))
    return "\n".join([f"| {title} | |", "|---|---|", *rows])
