"""Checks tools, and reads the types of their parameters from JSON schemas."""

import json
import re
from typing import Any

from snugfit.spec.errors import InputError
from snugfit.spec.json_limits import MAX_TOOLS_CHARS, check_nesting

MOST_ALTERNATIVES = 256
LENIENT = {"x-guidance": {"lenient": True}}  # in a schema: keywords that cannot be enforced are passed over
_NAME = re.compile(r"[\w.\-]{1,128}")


def check_tools(tools: list[Any]) -> None:
    """They have been through `as_tools`."""
    if len(text := json.dumps(tools, ensure_ascii=False, separators=(",", ":"), default=repr)) > MAX_TOOLS_CHARS:
        raise InputError(f"The tools are longer than the {MAX_TOOLS_CHARS:,} characters that snugfit reads.")
    check_nesting(text, "The tools")
    for tool in tools:
        function = tool.get("function")
        if not (isinstance(function, dict) and isinstance(name := function.get("name"), str) and _NAME.fullmatch(name)):
            raise InputError(f"A tool must be a function with a name of letters, digits, _, . and -, not {tool!r:.80}.")
        schema = function.get("parameters", {})
        kinds = ("properties", dict), ("required", list)
        if not isinstance(schema, dict) or not all(isinstance(schema.get(key, kind()), kind) for key, kind in kinds):
            raise InputError(f"The parameters of the tool {name} must be the JSON schema of an object.")


def has_strict_tool(tools: list[Any] | None) -> bool:
    """Whether one's arguments must follow its schema, even where the model may choose not to call it."""
    return any(tool["function"].get("strict") for tool in tools or ())


def alternatives(schema: Any, root: dict[str, Any]) -> list[dict[str, Any]]:
    """Schemas of at most one type each, whose union is `schema`. References are followed within `root`."""
    found, pending = list[dict[str, Any]](), [schema]
    for _ in range(MOST_ALTERNATIVES):  # references may form a cycle
        if not pending:
            return found
        each = pending.pop(0)
        each = each if isinstance(each, dict) else {}
        union = each.get("anyOf", each.get("oneOf"))
        if isinstance(reference := each.get("$ref"), str):
            pending.append(_referenced(reference, root))
        elif isinstance(union, list):
            pending += union
        elif isinstance(types := each.get("type"), list):
            pending += [each | {"type": kind} for kind in types]
        else:
            found.append(each)
    raise InputError(f"A tool's parameter has more than {MOST_ALTERNATIVES} alternatives, or refers only to itself.")


def _referenced(reference: str, root: Any) -> Any:
    for key in reference.split("/")[1:]:
        root = root.get(key.replace("~1", "/").replace("~0", "~")) if isinstance(root, dict) else None
    return root if reference.startswith("#") else None
