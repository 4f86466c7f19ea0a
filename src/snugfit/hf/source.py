"""A model as far as its config tells: what to plan for, and what to build."""

import os
from dataclasses import dataclass

import torch

from snugfit.hf.hub import Origin, locate
from snugfit.hf.inspect import Inspector
from snugfit.hf.shards import quantization_of
from snugfit.hf.skeleton import Config, Model, build_skeleton, read_config, resolve_dtype
from snugfit.hf.tokenizer import Tokenizer, load_tokenizer
from snugfit.planner.search import Measure
from snugfit.spec.anatomy import Anatomy


@dataclass(frozen=True)
class Source:
    origin: Origin
    config: Config
    anatomy: Anatomy
    measure: Measure
    stored: bool  # snugfit wrote it

    @property
    def name(self) -> str:
        return self.origin.name

    def skeleton(self, dtype: str | None = None) -> Model:
        return build_skeleton(self.config, getattr(torch, dtype or self.anatomy.dtype), self.origin.trust_remote_code)

    def tokenizer(self) -> Tokenizer | None:
        self.origin.companions()
        return load_tokenizer(self.origin.folder, self.config, self.origin.trust_remote_code)


def open_source(model: str | os.PathLike[str], dtype: str = "auto", trust_remote_code: bool = False) -> Source:
    """Downloads config.json and no weights."""
    origin = locate(model, trust_remote_code)
    marker = quantization_of(origin)
    stored = marker.get("quant_method") == "snugfit"
    if stored and dtype == "auto":
        dtype = marker.get("dtype", dtype)
    config = read_config(origin)
    inspector = Inspector(build_skeleton(config, resolve_dtype(config, dtype), trust_remote_code))
    return Source(origin, config, inspector.anatomy, inspector.measure, stored)
