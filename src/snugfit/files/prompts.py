"""A file of prompts: JSON Lines, a JSON list, or plain text with one on each line."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from snugfit.files.text import TextFile
from snugfit.spec.errors import InputError
from snugfit.spec.sizes import MIB, format_size

MAX_FILE_BYTES = 64 * MIB
MAX_LIST_BYTES = 2 * MIB  # a JSON list is parsed whole, which takes many times its size
MAX_LINE_CHARS = 2**21
TEXT_KEYS = ("prompt", "question", "instruction", "text", "input")
_TABLES = (".csv", ".tsv", ".parquet", ".xlsx")


@dataclass(frozen=True)
class Prompt:
    messages: list[dict[str, str]]  # each with a role and content
    place: str  # in the file, for messages


class PromptFile:
    """Parsed again on each pass, so that only its bytes are held."""

    def __init__(self, path: Path) -> None:
        if path.suffix.lower() in _TABLES:
            raise InputError(f'{path} is a table. Give JSON Lines such as {{"prompt": "..."}}, or one prompt a line.')
        self.path, self._text = path, TextFile(path, MAX_FILE_BYTES)
        self.count = sum(1 for _ in self)
        if not self.count:
            raise InputError(f"{path} holds no prompts.")

    def __iter__(self) -> Iterator[Prompt]:
        first = next((line for _, line in self._lines()), "")
        suffix = self.path.suffix.lower()
        is_json = suffix in (".json", ".jsonl", ".ndjson") or (suffix != ".txt" and first.startswith(("{", "[")))
        if is_json and (first in ("{", "[") or (first.startswith("[") and suffix not in (".jsonl", ".ndjson"))):
            yield from self._listed()
            return
        for number, line in self._lines():
            place = f"{self.path}, line {number:,}"
            yield _prompt(_parse(line, place) if is_json else line, place)

    def _lines(self) -> Iterator[tuple[int, str]]:
        for number, line in enumerate(self._text.lines(MAX_LINE_CHARS + 1), 1):
            if len(line) > MAX_LINE_CHARS:
                raise InputError(f"{self.path}, line {number:,}, is longer than {MAX_LINE_CHARS:,} characters.")
            if line := line.lstrip("\ufeff").strip():  # files that were joined have marks in the middle
                yield number, line

    def _listed(self) -> Iterator[Prompt]:
        if self._text.nbytes > MAX_LIST_BYTES:
            raise InputError(
                f"{self.path} is a JSON list of over {format_size(MAX_LIST_BYTES)}. Save it as JSON Lines."
            )
        found = _parse("".join(self._text.pieces()), str(self.path))
        for number, record in enumerate(found if isinstance(found, list) else [found], 1):
            yield _prompt(record, f"{self.path}, item {number:,}")


def _parse(text: str, place: str) -> Any:
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError) as error:
        where = f"line {error.lineno:,}, " if isinstance(error, json.JSONDecodeError) and "\n" in text else ""
        cause = f"{error.msg} at {where}column {error.colno:,}" if isinstance(error, json.JSONDecodeError) else error
        raise InputError(f"{place} is not valid JSON: {cause}.") from error


def _fields(record: object) -> dict[str, Any]:
    return {key.strip().lower(): value for key, value in record.items()} if isinstance(record, dict) else {}


def _prompt(record: object, place: str) -> Prompt:
    fields = _fields(record)
    key = next((key for key in ("messages", *TEXT_KEYS) if fields.get(key) is not None), None)
    content = fields[key] if key else record
    if isinstance(content, list) and content:
        return Prompt([_message(each, place) for each in content], place)
    if not isinstance(content, str):
        raise InputError(f'{place} holds no prompt. Write it like {{"prompt": "..."}} or {{"messages": [...]}}.')
    if key == "instruction" and isinstance(fields.get("input"), str) and fields["input"].strip():
        content += f"\n\n{fields['input']}"
    system = [{"role": "system", "content": fields["system"]}] if isinstance(fields.get("system"), str) else []
    if not content.strip():
        raise InputError(f"{place} holds an empty prompt.")
    return Prompt([*system, {"role": "user", "content": content}], place)


def _message(record: object, place: str) -> dict[str, str]:
    role, content = (_fields(record).get(key) for key in ("role", "content"))
    if not (isinstance(role, str) and isinstance(content, str)):
        raise InputError(f"{place} has a message without a role and a content, each as text.")
    return {"role": role.strip().lower(), "content": content}
