"""Matches the tensors of a checkpoint's files to those of its model, by names and shapes alone."""

import copy
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_checkpoint_conversion_mapping, get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from snugfit.formats.quantized.tensor import Quantized
from snugfit.hub.model_files import CONFIG_FILE, ModelFiles
from snugfit.io.number_formats import Published
from snugfit.io.text import read_json
from snugfit.modeling.skeleton import Model, find_blocks
from snugfit.modeling.text_model import DECODERS
from snugfit.spec.anatomy import Anatomy, Param
from snugfit.spec.errors import InputError, summarize
from snugfit.weights.install import aliases

# Settings that count the multi-token prediction (MTP) blocks after the last one. transformers does not run those.
_MTP_COUNTS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_layers")
# What checkpoints keep in a block beside its parameters: rotary tables, attention masks (GPT-2's is named `bias`),
# scales for quantized activations or KV caches, and training state.
_HARMLESS_IN_BLOCK = re.compile(
    r"bias|\w*(freq|cached|mask|position|scale_(attn|input|act))\w*|_extra_state|tokens_per_expert|num_batches_tracked"
    r"|(q|k|v|kv|prob|input|output|act|activation|weight)_(scale|zero_point)\w*"
)
# Layers outside the blocks that a config can switch off: norms, learned positions, and OPT's projections.
_OPTIONAL_LAYER = re.compile(r"(?i)norm|(^|_)ln(_|$)|position|pos_emb|^wpe$|^project_(in|out)$")
_OTHER_TOWER = re.compile(r"vis(ion|ual)|image|img|video|patch|audio|speech|modal|mm_|projector|encoder|mtp|nextn")
_TOWER_PATH = re.compile(r"(model\.)?(visual|vision_\w+|audio_\w+)\.")


@dataclass(eq=False)
class Conversion:
    """One of transformers' converters, which join, split or permute tensors, with the tensors that it takes."""

    converter: Any
    first_target: str
    sources: dict[str, list[tuple[str, Published]]] = field(default_factory=dict)  # by pattern

    def run(self, model: Model, dtype: torch.dtype, expert: int | None = None, meta: bool = False) -> dict[str, Tensor]:
        converter = copy.deepcopy(self.converter)
        for pattern, sources in self.sources.items():
            for key, source in sources if expert is None else sources[expert : expert + 1]:
                read = partial(torch.empty, source.shape, device="meta") if meta else source.read
                converter.add_tensor(self.first_target, key, pattern, partial(read, dtype=dtype))
        results = converter.convert(self.first_target, model=model, config=model.config)
        return {name: result[0] if isinstance(result, list) else result for name, result in results.items()}

    def all_sources(self) -> list[Published]:
        return [source for group in self.sources.values() for _, source in group]

    def per_expert(self, param: Param) -> bool:
        return all("*" in pattern and len(found) == param.experts for pattern, found in self.sources.items())

    def stacked(self, param: Param, expert: int | None) -> list[Published] | None:
        """The tensors whose rows, one after another, are that expert's. None if the conversion does more than that."""
        steps = [(type(step), getattr(step, "dim", None)) for step in self.converter.operations]
        plain = steps in ([(MergeModulelist, 0)], [(MergeModulelist, 0), (Concatenate, 1)])
        if not plain or expert is None or not self.per_expert(param):
            return None
        return [self.sources[pattern][expert][1] for pattern in self.converter.source_patterns]


Matched = dict[str, list[tuple[str, Published | Conversion]]]  # for each tied name of a tensor that is there
Found = dict[str, tuple[Published | Conversion, tuple[int, ...]]]  # by the model's name, with its shape


def match_tensors(origin: ModelFiles, tensors: Mapping[str, Published], model: Model, anatomy: Anatomy) -> Matched:
    """Maps each of the model's tensors to its sources in the checkpoint, one for each tied name that is there."""
    name = origin.name
    found, unplaced = _resolve(name, tensors, model, _outer_transforms(origin, model))
    matched, names = {}, aliases(model)
    for param in anatomy.params:
        matched[param.name] = [(alias, found[alias][0]) for alias in names[param.name] if alias in found]
        if not matched[param.name]:
            raise InputError(f"The checkpoint of {name} has no tensor for {param.name}.")
        alias, source = matched[param.name][0]
        shape = found[alias][1]
        if isinstance(source, Published) and _is_turned(source, param, model):
            matched[param.name][0] = alias, (turned := replace(source, flipped=not source.flipped))
            shape = turned.shape
        if shape != param.shape:
            raise InputError(f"{param.name} is {shape} in {name}, but its config calls for {param.shape}.")
        for each in [source] if isinstance(source, Published) else source.all_sources():
            if "float" in param.dtype and type(each) is Published and not each.data.torch_dtype.is_floating_point:
                raise InputError(f"{param.name} in {name} holds {each.data.dtype} codes, which snugfit cannot read.")
    if left := _left_out(unplaced, model):
        raise InputError(
            f"The checkpoint of {name} holds {left[0][:200]}{f' and {len(left) - 1:,} more' * (len(left) > 1)}, which "
            "its config leaves out, so the answers would be wrong. Mend config.json, or save the model again."
        )
    return matched


def _is_turned(source: Published, param: Param, model: Model) -> bool:
    """Quantizers make a Conv1D a linear layer. Qwen3-VL's experts are published with their inputs first."""
    if param.experts:
        return model.config.model_type == "qwen3_moe" and len(source.shape) == 3 and source.shape != param.shape
    return isinstance(source, Quantized) and param.transposed


def _outer_transforms(origin: ModelFiles, model: Model) -> list[Any]:
    """How transformers renames and converts the tensors of the multimodal model that `model` is the text part of."""
    family = read_json(origin.folder / CONFIG_FILE).get("model_type")
    return [] if family == model.config.model_type else get_checkpoint_conversion_mapping(family) or []


def _of_kind(transforms: Iterable[Any], kind: type) -> list[Any]:
    return [transform for transform in transforms if isinstance(transform, kind)]


def _resolve(name: str, tensors: Mapping[str, Published], model: Model, outer: list[Any]) -> tuple[Found, list[str]]:
    """Returns the model's tensors that the checkpoint provides, and the renamed keys that have no place."""
    wanted, transforms = model.state_dict(), get_model_conversion_mapping(model)
    renamings, outer_renamings = _of_kind(transforms, WeightRenaming), _of_kind(outer, WeightRenaming)
    converters = _of_kind([*transforms, *outer], WeightConverter)
    by_pattern = {pattern: converter for converter in reversed(converters) for pattern in converter.source_patterns}
    found: Found = {}
    conversions, unplaced = dict[str, Conversion](), list[str]()
    for key in sorted(tensors, key=dot_natural_key):
        attempts: list[tuple[str, str | None]] = []
        in_outer = rename_source_key(key, outer_renamings, [])[0]
        for spelling in dict.fromkeys([*_spellings(key), *_spellings(in_outer)]):
            for rules in ((renamings, converters), ([], [])):
                if not attempts or attempts[-1][0] not in wanted:
                    attempts.append(rename_source_key(spelling, *rules, model.base_model_prefix, wanted))
        target, pattern = attempts[-1]
        if target not in wanted:
            harmless = tensors[key].is_unused() or (in_outer != key and _TOWER_PATH.match(in_outer))
            unplaced += () if harmless else dict.fromkeys(renamed for renamed, _ in attempts[::2])
        elif pattern is None:
            found[target] = tensors[key], tensors[key].shape
        else:
            conversion = conversions.setdefault(target, Conversion(by_pattern[pattern], target))
            conversion.sources.setdefault(pattern, []).append((key, tensors[key]))
    for target, conversion in conversions.items():
        try:
            results = conversion.run(model, torch.float32, meta=True)
        except Exception as error:
            raise InputError(
                f"The tensors for {target} in {name} are incomplete or misshapen: {summarize(error)}"
            ) from error
        found |= {each: (conversion, tuple(result.shape)) for each, result in results.items()}
    return found, unplaced


def _left_out(unplaced: Iterable[str], model: Model) -> list[str]:
    """The unplaced tensors that would change the logits. Buffers, other heads, MTP layers and towers pass."""
    blocks, own, modules = find_blocks(model), model.state_dict(), dict(model.named_modules())
    buffers = dict(model.named_buffers(remove_duplicate=False))
    stacks = {name.rpartition(".")[0] for name in blocks}
    extra = max(getattr(model.config, key, None) or 0 for key in _MTP_COUNTS)
    ignored = [*(getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()), r"cross_?attention"]

    def matters(name: str) -> bool:
        if name.endswith(".bias") and f"{name.removesuffix('bias')}weight" in own:
            return True
        *path, leaf = name.split(".")
        if (match := re.match(r"(.+?)\.(\d+)\.", name)) and match[1] in stacks:
            predicts_ahead = len(blocks) <= int(match[2]) < len(blocks) + extra
            return not (predicts_ahead or name in buffers or _HARMLESS_IN_BLOCK.fullmatch(leaf))
        parent = modules.get(".".join(path[:-1]))
        if (
            leaf != "weight" or not path or parent is None or type(parent) is torch.nn.Module
        ):  # a tower that was removed
            return False
        return bool(_OPTIONAL_LAYER.search(path[-1])) and not _OTHER_TOWER.search(path[-1])

    prefixes = ("", f"{model.base_model_prefix}.")
    return [
        name
        for name in unplaced
        if any(matters(prefix + name) for prefix in prefixes)
        and not any(re.search(pattern, prefix + name) for pattern in ignored for prefix in prefixes)
    ]


def _spellings(key: str) -> list[str]:
    """The key, and what it would be if the text model had been saved without the multimodal one around it."""
    parts = (key.partition(f"{decoder}.") for decoder in DECODERS)
    return [key, *(each for before, nested, after in parts if nested for each in (before + after, after))]
