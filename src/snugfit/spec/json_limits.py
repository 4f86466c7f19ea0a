"""Limits on JSON that is parsed while a model holds the rest of the memory."""

import json
import re
from itertools import accumulate
from typing import Any

from snugfit.spec.errors import InputError

MAX_DEPTH, MAX_VALUES = 64, 2**16
MAX_SCHEMA_CHARS, MAX_TOOLS_CHARS = 2**16, 2**18

_STRING = re.compile(r'"(?:[^"\\]++|\\.?)*+"?', re.DOTALL)


def check_nesting(text: str, what: str, most_values: int = MAX_VALUES) -> None:
    """Before `text` is parsed, which can take thirty times its size."""
    bare, strings = _STRING.subn("", text, 2 * most_values + 1)
    if strings > 2 * most_values or sum(map(bare.count, ",[{")) > most_values:
        raise InputError(f"{what} has more than the {most_values:,} JSON values that snugfit reads.")
    if max(accumulate(1 if each[0] in "[{" else -1 for each in re.finditer(r"[][{}]", bare)), default=0) > MAX_DEPTH:
        raise InputError(f"{what} is nested more than {MAX_DEPTH} deep.")


def parse_schema(schema: Any) -> str | None:
    """A JSON schema, given as an object or as its text, in compact text."""
    if schema is None:
        return None
    try:
        schema = json.loads(schema) if isinstance(schema, str) else schema
        text = json.dumps(schema, separators=(",", ":"), ensure_ascii=False, allow_nan=False)
        text.encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"The JSON schema is not valid JSON: {error}.") from error
    if not isinstance(schema, dict):
        raise InputError(f"The JSON schema must be an object, not {text:.60}.")
    if len(text) > MAX_SCHEMA_CHARS:
        raise InputError(f"The JSON schema is longer than the {MAX_SCHEMA_CHARS:,} characters that snugfit reads.")
    check_nesting(text, "The JSON schema")
    return text
