"""Serialization of values between ranks: JSON, followed by the bytes of any tensors.

Nothing is pickled. A message can make a rank build only plain data and the classes that were allowed here beforehand.
In the JSON, every value that is not a number, a string or a list is an object with one key, which names its kind.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from typing import Any, TypeVar, get_args

import torch
from torch import Tensor

from snugfit.spec.errors import SnugfitError

T = TypeVar("T")
LENGTH_BYTES = 8  # of the prefix that gives the JSON's length


@dataclass(frozen=True)
class _Codec:
    """How one class is converted to serializable values, and back."""

    pack: Callable[[Any], Any]
    unpack: Callable[[Any], Any]


_CODECS: dict[str, _Codec] = {}


def _class_name(kind: type) -> str:
    return kind.__qualname__ if kind.__module__ == "builtins" else f"{kind.__module__}.{kind.__qualname__}"


def allow_as(kind: type[T], pack: Callable[[T], Any], unpack: Callable[[Any], T]) -> None:
    """Allows instances of `kind` to be sent, as whatever `pack` returns for them."""
    _CODECS[_class_name(kind)] = _Codec(pack, unpack)


def allow_attributes(kind: type[T]) -> None:
    """Allows a class whose attributes are plain data, and whose constructor must not run again."""

    def rebuild(attributes: dict[str, Any]) -> T:
        vars(made := object.__new__(kind)).update(attributes)
        return made

    allow_as(kind, vars, rebuild)


def allow(annotation: Any) -> None:
    """Allows snugfit's dataclasses and named tuples that a type annotation mentions, and those in their fields."""
    for argument in get_args(annotation):
        allow(argument)
    if not isinstance(annotation, type) or not annotation.__module__.startswith("snugfit."):
        return
    if _class_name(annotation) in _CODECS:
        return
    if is_dataclass(annotation):
        types = {each.name: each.type for each in fields(annotation) if each.init}
    elif issubclass(annotation, tuple):
        types = annotation.__annotations__
    else:
        return
    allow_as(annotation, lambda value: {name: getattr(value, name) for name in types}, lambda own: annotation(**own))
    for each in types.values():
        allow(each)


def encode(value: Any) -> bytearray:
    blob = bytearray()
    text = json.dumps(_plain(value, blob), separators=(",", ":")).encode()
    return bytearray(len(text).to_bytes(LENGTH_BYTES, "little")) + text + blob


def decode(message: bytes | bytearray) -> Any:
    end = LENGTH_BYTES + int.from_bytes(message[:LENGTH_BYTES], "little")
    blob = memoryview(message)[end:]
    return json.loads(message[LENGTH_BYTES:end], object_hook=lambda tagged: _rebuilt(*tagged.popitem(), blob))


def _plain(value: Any, blob: bytearray) -> Any:
    """The bytes of tensors are appended to `blob`."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list):
        return [_plain(each, blob) for each in value]
    if isinstance(value, Tensor):
        start = len(blob)
        blob += value.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data
        return {"tensor": [str(value.dtype), list(value.shape), start, len(blob)]}
    kind = Path if isinstance(value, Path) else dict if isinstance(value, Mapping) else type(value)
    if (name := _class_name(kind)) not in _CODECS:
        raise TypeError(f"A {name} cannot be sent to another rank.")
    packed = _CODECS[name].pack(value)
    return {name: _plain(packed, blob)}


def _rebuilt(name: str, content: Any, blob: memoryview) -> Any:
    if name == "tensor":
        dtype, shape, start, stop = content
        if start == stop:
            return torch.empty(0, dtype=_DTYPES[dtype]).view(shape)
        return torch.frombuffer(bytearray(blob[start:stop]), dtype=_DTYPES[dtype]).view(shape)
    if name not in _CODECS:
        raise SnugfitError(f"Another rank sent a {name[:100]}, which is not allowed. Do all run the same snugfit?")
    return _CODECS[name].unpack(content)


_DTYPES = {str(each): each for each in vars(torch).values() if isinstance(each, torch.dtype)}
allow_as(tuple, list, tuple)
allow_as(set, list, set)
allow_as(frozenset, list, frozenset)
allow_as(dict, lambda mapping: [[key, value] for key, value in mapping.items()], dict)
allow_as(range, lambda span: [span.start, span.stop, span.step], lambda bounds: range(*bounds))
allow_as(Path, str, Path)
