"""Which column of a row holds which part of an example."""

from collections.abc import Collection, Mapping
from typing import Any

from snugfit.data.rows import column_name
from snugfit.spec.errors import InputError

# For each part of an example, the columns that may hold it. The first that a row has is the one used.
COLUMNS = {
    "messages": ("messages", "conversations", "conversation", "dialogue", "chat"),
    "prompt": ("prompt", "question", "instruction", "query", "problem", "user", "input"),
    "completion": ("completion", "answer", "output", "response", "solution", "assistant", "target"),
    "input": ("input", "context"),
    "system": ("system", "system_prompt"),
    "text": ("text", "content"),
    "history": ("history",),
    "tools": ("tools", "functions"),
    "reasoning": (),
    "verdict": (),  # marks an answer as good or bad; `column_checks` knows its usual names
    "chosen": (),  # like the next, `preferences` knows its usual names
    "rejected": (),
}
_JUDGING = ("verdict", "chosen", "rejected")
_SHAPES = ({"messages"}, {"prompt", "completion"}, {"text"})


class Columns:
    """`named` is the user's `--columns`, as part to column. An empty name means that the part is not read."""

    def __init__(self, spec: str | Mapping[str, str] | None) -> None:
        self.named, self.candidates = _parse(spec), dict[str, tuple[str, ...]]()
        # Naming a column for one shape rules the other shapes out.
        chosen = [shape for shape in _SHAPES if shape & self.named.keys()]
        for part, names in COLUMNS.items():
            ruled_out = chosen and any(part in shape for shape in _SHAPES if shape not in chosen)
            usual = () if ruled_out else tuple(name for name in names if name not in self.named.values())
            self.candidates[part] = tuple(filter(None, [self.named[part]])) if part in self.named else usual
        self.known = {name for names in self.candidates.values() for name in names}

    def usable(self, names: Collection[str]) -> int:
        """How many of these columns are known, or 0 if they cannot make an example."""
        enough = any(name in names for part in ("messages", "prompt", "text") for name in self.candidates[part])
        complete = all(name in names for name in self.named.values() if name)
        return len(self.known.intersection(names)) if enough and complete else 0

    def pick(self, row: Mapping[str, Any]) -> dict[str, str]:
        """The column for each part that the row has."""
        picked: dict[str, str] = {}
        for part, names in self.candidates.items():
            if part not in _JUDGING and (present := [n for n in names if n in row and n not in picked.values()]):
                picked[part] = next((name for name in present if row[name] is not None), present[0])
        return picked

    def flag(self, **more: str) -> str:
        """The user's `--columns` with more parts, to suggest in an error."""
        return "--columns " + ",".join(f"{part}={name}" for part, name in (self.named | more).items())


def is_blank(value: Any) -> bool:
    return value is None or value == [] or value != value or (isinstance(value, str) and not value.strip())


def _parse(spec: str | Mapping[str, str] | None) -> dict[str, str]:
    """Parses `prompt=Frage,completion=Antwort,tools=`."""
    if spec is None or isinstance(spec, Mapping):
        items = [(key, "=", name) for key, name in (spec or {}).items()]
    else:
        items = [item.partition("=") for item in str(spec).split(",") if item.strip()]
    columns = {}
    for key, equals, name in items:
        known = column_name(key)
        part = known if known in COLUMNS else next((p for p, names in COLUMNS.items() if known in names), None)
        if part is None or not equals or (not column_name(name) and any(part in shape for shape in _SHAPES)):
            raise InputError(
                f"--columns takes PART=COLUMN, where PART is one of {', '.join(COLUMNS)}; not {key!s:.40}."
            )
        columns[part] = column_name(name)
    return columns
