"""Where each of a model's tensors is in a GGUF file, and how llama.cpp's converter has rearranged it."""

import re
from dataclasses import dataclass
from typing import Any

import gguf
import torch
from torch import Tensor

from snugfit.formats.gguf.families import FAMILIES
from snugfit.spec.anatomy import Param
from snugfit.spec.errors import InputError

# Ends of names that the gguf library's table lacks, and those that it knows the same tensors by.
_SPELLINGS = {
    r"block_sparse_moe\.router\.": "mlp.gate.",
    r"block_sparse_moe\.": "mlp.",
    r"\.dt_bias$": ".dt_proj.bias",
    r"(\.sinks|experts\.\w+_proj)$": r"\1.weight",
    r"_proj_bias$": "_proj.bias",
}


@dataclass(frozen=True, eq=False)
class Piece:
    """One tensor of the file. A matrix there has its outputs first, however the model holds it."""

    name: str
    shape: tuple[int, ...]
    outputs: Tensor  # for each of its outputs, the model's. They are a matrix's rows, or lie along `axis`.
    axis: int | None = None  # of a small tensor, which is converted whole
    inputs: Tensor | None = None  # the same for a matrix's columns, if they are in another order
    offset: float = 0.0  # that has been added
    decay: bool = False  # it is -exp of the model's

    def to_file(self, values: Tensor) -> Tensor:
        assert self.axis is not None
        values = values.index_select(self.axis, self.outputs).reshape(self.shape)
        return -values.exp() if self.decay else values + self.offset

    def from_file(self, values: Tensor, out: Tensor) -> None:
        assert self.axis is not None
        values, shape = (-values).log() if self.decay else values - self.offset, list(out.shape)
        shape[self.axis] = len(self.outputs)
        out.index_copy_(self.axis % out.dim(), self.outputs, values.view(shape))


class Placement:
    def __init__(self, config: Any, name: str) -> None:
        self._config, self._name, self.family = config, name, FAMILIES[config.model_type]
        self._names = gguf.get_tensor_name_map(self.family.arch, config.num_hidden_layers)

    def pieces(self, param: Param) -> list[Piece]:
        name = param.name
        for pattern, known in _SPELLINGS.items():
            name = re.sub(pattern, known, name)
        small = len(param.shape) == 1 or name.endswith((".bias", "conv1d.weight", "shared_expert_gate.weight"))
        axis = None if not small else 0 if "conv1d" in name else -1
        outputs = torch.arange(param.rows if axis is None else param.shape[axis])
        if ".experts.gate_up_proj." not in name:
            return [self._piece(name, param, outputs, axis)]
        halves = (outputs[::2], outputs[1::2]) if self.family.interleaved else outputs.chunk(2)
        names = (name.replace("gate_up_proj", half) for half in ("gate_proj", "up_proj"))
        return [self._piece(each, param, own, axis) for each, own in zip(names, halves, strict=True)]

    def _piece(self, name: str, param: Param, outputs: Tensor, axis: int | None) -> Piece:
        if (known := self._names.get_name(name, try_suffixes=(".weight", ".bias"))) is None:
            raise InputError(f"llama.cpp has no place for {param.name} of {self._name}.")
        if self.family.post_attention_norm and name.endswith("post_attention_layernorm.weight"):
            known = re.sub(r"\w+\.weight", "post_attention_norm.weight", known)
        role, inputs = known.split(".")[2] if known.startswith("blk.") else "", None
        if self.family.paired_rotation and role in ("attn_q", "attn_k"):
            heads = self._config.num_attention_heads if role == "attn_q" else self._config.num_key_value_heads
            outputs = outputs.view(heads, 2, -1).mT.flatten()
        elif role == "ssm_out":
            inputs = self._by_value_heads(torch.arange(param.cols))
            inputs = None if torch.equal(inputs, torch.arange(param.cols)) else inputs
        elif ".linear_attn." in name and role != "ssm_norm":
            config, joined = self._config, role in ("attn_qkv", "ssm_conv1d")
            keys = 2 * config.linear_num_key_heads * config.linear_key_head_dim * joined
            outputs = torch.cat([outputs[:keys], self._by_value_heads(outputs[keys:])])
        shape = [*param.shape[:-2], len(outputs), param.cols] if axis is None else [*param.shape]
        if axis is not None:
            shape[axis] = len(outputs)
            shape = [size for size in shape[:-1] if size > 1] + shape[-1:]
        offset = self.family.norm_offset if name.endswith("norm.weight") and role != "ssm_norm" else 0
        return Piece(known, tuple(shape), outputs, axis, inputs, offset, role == "ssm_a")

    def _by_value_heads(self, index: Tensor) -> Tensor:
        """transformers has the value heads of each key head together. llama.cpp takes one of each in turn."""
        keys, values = self._config.linear_num_key_heads, self._config.linear_num_value_heads
        return index.view(keys, values // keys, -1).transpose(0, 1).flatten()
