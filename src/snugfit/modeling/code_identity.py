"""Tells which of some reference classes in transformers a module's class has the same code as.

Most families copy their parts from a few others, so a part that is known is known under any name. The source is
compared, not imported: importing dozens of families would take seconds, and memory that counts against the limit.
"""

import ast
import inspect
import re
from collections.abc import Mapping
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, TypeVar

import transformers

T = TypeVar("T")

_FAMILIES = Path(transformers.__file__).parent / "models"
_DEFINITION = re.compile(r"^(?:class|def) (\w+).*?(?=^[\w@#]|\Z)", re.MULTILINE | re.DOTALL)
# The first is the family's own way to what every attention implementation computes. The other only adds to the loss.
_IGNORED = ("eager_attention_forward", "load_balancing_loss_func")


def recognize(module: object, known: Mapping[str, T]) -> T | None:
    """The entry for the module's class. Keys are like `llama.LlamaMLP`."""
    kind: Any = type(module)
    key = _reference(kind, tuple(known))
    return None if key is None else known[key]


@cache
def _reference(kind: type, keys: tuple[str, ...]) -> str | None:
    home = kind.__module__.split(".")
    if home[0] == "transformers" and (name := f"{home[-2]}.{kind.__name__}") in keys:
        return name
    try:
        code = _code(Path(inspect.getfile(kind)), kind.__name__)
    except TypeError:  # it was not defined in a file
        return None
    return next((key for key in keys if code is not None and code == _reference_code(key)), None)


@cache
def _reference_code(key: str) -> int | None:
    family, name = key.split(".")
    return _code(_FAMILIES / family / f"modeling_{family}.py", name)


@lru_cache(4)
def _definitions(path: Path) -> dict[str, str]:
    text = path.read_text(errors="replace") if path.is_file() else ""
    return {match[1]: match[0] for match in _DEFINITION.finditer(text)}


def _code(path: Path, name: str) -> int | None:
    """A hash of the class's `forward`, and of the methods and the file's functions that it calls."""
    definitions = _definitions(path)
    try:
        methods = {node.name: node for node in _parse(definitions[name]).body if isinstance(node, ast.FunctionDef)}
        functions, seen = [methods.pop("forward")], {*_IGNORED}
        for node in (node for function in functions for node in ast.walk(_bare(function))):
            if isinstance(node, ast.Attribute) and node.attr in methods:
                functions.append(methods.pop(node.attr))
            elif isinstance(node, ast.Name) and node.id not in seen and definitions.get(node.id, "").startswith("def"):
                functions.append(_parse(definitions[node.id]))
                seen.add(node.id)
    except (KeyError, SyntaxError):
        return None
    return hash(tuple(map(ast.dump, functions)))


def _parse(text: str) -> ast.FunctionDef:
    return ast.parse(text).body[0]  # type: ignore[return-value]


def _bare(function: ast.FunctionDef) -> ast.FunctionDef:
    """Drops its docstring, decorators and annotations."""
    function.decorator_list, function.returns = [], None
    function.body = function.body[ast.get_docstring(function) is not None :]
    for node in ast.walk(function):
        if isinstance(node, ast.arg | ast.AnnAssign):
            node.annotation = ast.Constant(None)
    return function
