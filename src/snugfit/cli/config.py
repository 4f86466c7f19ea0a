"""A verb's options from a file. Those on the command line win."""

import json
import tomllib
from collections.abc import Mapping
from typing import Any

from typer import Context

from snugfit.io.paths import user_path
from snugfit.io.text import TextFile
from snugfit.spec.errors import InputError
from snugfit.spec.sizes import MIB

MAX_CONFIG_BYTES = MIB


def apply_config(context: Context, name: str | None) -> None:
    if name is None:
        return
    path, params = user_path(name), [param for param in context.command.params if param.name != "config"]
    known = {_key(spelling): param.name for param in params for spelling in (param.name or "", *param.opts)}
    options = _parse("".join(TextFile(path, MAX_CONFIG_BYTES).pieces()), path.suffix.lower(), str(path))
    if unknown := [str(key) for key in options if _key(str(key)) not in known]:
        raise InputError(
            f"{path} sets {unknown[0][:60]}, which is not an option. `snugfit {context.info_name} --help` lists them."
        )
    context.default_map = {known[_key(str(key))]: _text(value) for key, value in options.items() if value is not None}


def _key(spelling: str) -> str:
    return spelling.strip().lstrip("-").lower().replace("-", "_")


def _parse(text: str, suffix: str, name: str) -> Mapping[Any, Any]:
    import yaml

    try:
        if suffix == ".json":
            options = json.loads(text)
        else:
            # YAML's own types would make 010 eight, and `no` false.
            options = tomllib.loads(text) if suffix == ".toml" else yaml.load(text, yaml.BaseLoader) or {}
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{name} cannot be read: {' '.join(str(error).split())[:300]}") from error
    if not isinstance(options, dict):
        raise InputError(f"{name} should map options to values, as YAML, or as TOML or JSON with that suffix.")
    return {key: None if value in ("", "null", "~") else value for key, value in options.items()}


def _text(value: object) -> str:
    """As it would be typed."""
    if isinstance(value, dict):
        return ",".join(f"{key}={each}" for key, each in value.items() if isinstance(each, str | int))
    if isinstance(value, list):
        return ",".join(f"{each!s:.200}" for each in value[:1000] if not isinstance(each, list | dict))
    return str(value)
