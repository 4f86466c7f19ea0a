"""A transformers model with no weights in it."""

import copy
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from logging import CRITICAL
from typing import Any

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers import __version__ as transformers_version
from transformers.models.auto.configuration_auto import CONFIG_MAPPING
from transformers.utils import logging

from snugfit.hub.model_files import CONFIG_FILE, ModelFiles
from snugfit.io.text import read_json
from snugfit.modeling import compat
from snugfit.modeling.mamba_scan import continue_scans
from snugfit.modeling.text_model import remove_towers, runs_whole, text_config
from snugfit.spec.errors import InputError, summarize
from snugfit.spec.settings import DTYPES
from snugfit.system.forks import ForkSafeLock
from snugfit.weights.install import aliases, install

Model = PreTrainedModel
Config = PreTrainedConfig

# Far beyond any published model. A typo past these would hang while its modules are built.
MAX_COUNTS = {
    r"(n|num)_\w*(layers?|blocks)": 2048,
    r"(n|num)_\w*(experts|heads?)": 2**20,
    r"hidden_size|\w*intermediate_size|\w*head_dim|n_embd|d_model": 2**20,
    r"vocab_size": 2**24,
    r"\w*(_size|_dim)": 2**32,
}
_POSITIVE = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads")
_QUIETING = ForkSafeLock()
_LEVELS: list[int] = []  # of logging, before each `quiet` that has not ended


@contextmanager
def quiet() -> Iterator[None]:
    """Holds back transformers' warnings about inputs that snugfit made up."""
    with _QUIETING.lock:  # the level is global, and threads' uses may overlap
        _LEVELS.append(logging.get_verbosity())
        logging.set_verbosity(CRITICAL)
    try:
        yield
    finally:
        with _QUIETING.lock:
            logging.set_verbosity(_LEVELS.pop())


def read_config(origin: ModelFiles, text_only: bool = True) -> Config:
    """The text model's config, or the published one if it has no text part."""
    path = origin.folder / CONFIG_FILE
    raw = read_json(path)
    _check_counts(raw, origin.name)
    if empty := [key for key in _POSITIVE if isinstance(raw.get(key), int) and raw[key] < 1]:
        raise InputError(f"The config of {origin.name} sets {empty[0]} to {raw[empty[0]]}. It must be at least 1.")
    kind = raw.get("model_type")
    known = isinstance(kind, str) and kind in CONFIG_MAPPING
    remote = "AutoConfig" in (raw.get("auto_map") or ())
    if remote and not known and not origin.trust_remote_code:
        raise InputError(f"{origin.name} brings its own Python code. If you trust it, pass --trust-remote-code.")
    if not known and not remote:
        raise InputError(f"{origin.name} has the model type {kind!r}, unknown to transformers {transformers_version}.")
    try:
        if remote and origin.trust_remote_code:
            origin.companions()
            config: Config = AutoConfig.from_pretrained(origin.folder, trust_remote_code=True)
        else:
            # As AutoConfig does, but with our reader's errors.
            kind = "ministral" if kind == "mistral" and "layer_types" in raw else kind
            config = CONFIG_MAPPING[str(kind)].from_dict(compat.decode_special_floats(raw | {"model_type": kind}))
    except Exception as error:
        raise InputError(f"{path} is not a valid config: {summarize(error)}") from error
    config.name_or_path = str(origin.folder)
    return text_config(config, origin.name) if text_only and not (remote and origin.trust_remote_code) else config


def _check_counts(raw: dict[str, Any], name: str) -> None:
    for key, value in raw.items():
        if isinstance(value, dict):
            _check_counts(value, name)
        for pattern, most in MAX_COUNTS.items():
            if isinstance(value, int) and value > most and re.fullmatch(pattern, key):
                raise InputError(f"The config of {name} sets {key} to {value:,}. snugfit accepts up to {most:,}.")


def resolve_dtype(config: Config, asked: str, usual: str | None, supported: Collection[str]) -> torch.dtype:
    """`auto` is `usual` or else the checkpoint's, and float16 for bfloat16 on a device without it."""
    name = str(asked).removeprefix("torch.")
    if name not in DTYPES:
        raise InputError(f"Unknown dtype {name[:40]!r}. Choose {', '.join(DTYPES)}.")
    if name == "auto":
        name = str(usual or config.dtype).removeprefix("torch.")
        name = name if name in DTYPES else "bfloat16" if name.startswith("float8") else "float32"
        name = name if name in supported else "float16"
    if name not in supported:
        raise InputError(f"This device cannot compute in {name}. Choose {' or '.join(supported)}.")
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def required_attention(config: Config) -> str | None:
    return (
        "eager" if getattr(config.get_text_config(decoder=True), "attn_logit_softcapping", None) else None
    )  # sdpa has no soft cap


def build_skeleton(config: Config, dtype: torch.dtype, trust_remote_code: bool = False, towers: bool = False) -> Model:
    """Every tensor is on the meta device. With `towers` it is a whole image-text model."""
    config = copy.deepcopy(config)
    vars(config).pop("quantization_config", None)
    # Eager experts multiply one expert at a time, which is what a packed or streamed stack can do.
    options = {"dtype": dtype, "experts_implementation": "eager", "trust_remote_code": trust_remote_code}
    if attention := required_attention(config):
        options["attn_implementation"] = attention
    kind: Any = AutoModelForImageTextToText if towers or runs_whole(config) else AutoModelForCausalLM
    try:
        with torch.device("meta"), quiet():
            model: Model = kind.from_config(config, **options)
    except Exception as error:
        raise InputError(f"transformers cannot build this {config.model_type} model: {summarize(error)}") from error
    if runs_whole(config) and not towers:
        remove_towers(model)
    if wide := [pattern.replace("*", ".*") for pattern in compat.float32_patterns(model, dtype)]:
        tensors = model.state_dict()
        for name, names in aliases(model).items():
            if tensors[name].is_floating_point() and re.search("|".join(wide), name):
                install(model, names, tensors[name].float())
    continue_scans(model)
    model.eval().requires_grad_(False)
    return model


def compute_buffers(model: Model) -> None:
    """Fills the tables that no checkpoint holds. Call it before loading: it would overwrite weights."""
    for name, buffer in list(model.named_non_persistent_buffers(remove_duplicate=False)):
        install(model, [name], torch.zeros_like(buffer, device="cpu"))
    for module in model.modules():
        vars(module).pop("_is_hf_initialized", None)
    with torch.random.fork_rng(devices=[]):
        model.initialize_weights()


def find_blocks(model: torch.nn.Module, prefix: str = "") -> dict[str, torch.nn.Module]:
    """The repeated layers: members of the outermost module lists."""
    blocks = {}
    for name, child in model.named_children():
        if isinstance(model, torch.nn.ModuleList) and not isinstance(child, torch.nn.ModuleList):
            if any(parameter.dim() > 1 for parameter in child.parameters()):
                blocks[prefix + name] = child
        else:
            blocks |= find_blocks(child, f"{prefix}{name}.")
    return blocks
