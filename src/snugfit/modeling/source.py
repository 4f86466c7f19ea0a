"""A model as its config describes it, without weights: the input to planning and to building it."""

import copy
import os
import warnings
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from snugfit.hub.model_files import CONFIG_FILE, TOKENIZER_CONFIG, ModelFiles, locate
from snugfit.io.text import read_json
from snugfit.modeling.checkpoint_files import is_fp8, quantization_of, weights_dtype
from snugfit.modeling.inspector import Inspector
from snugfit.modeling.skeleton import Config, Model, build_skeleton, read_config, resolve_dtype
from snugfit.modeling.tokenizer import Tokenizer, load_tokenizer
from snugfit.modeling.training_trace import trace_training
from snugfit.planner.overrides import with_base_schemes
from snugfit.planner.request import Measure
from snugfit.spec.anatomy import Anatomy, Fusion
from snugfit.spec.errors import InputError
from snugfit.spec.settings import DTYPES
from snugfit.spec.training import TrainingTrace
from snugfit.spec.tuning import Adapter, Tuning


@dataclass(frozen=True)
class Source:
    origin: ModelFiles
    config: Config
    anatomy: Anatomy
    measure: Measure
    stored: bool  # whether it is in snugfit's quantized format
    imported: Anatomy | None = None  # with the checkpoint's own schemes, if another tool has quantized it
    adapter: Adapter | None = None  # whose changes to the vocabulary and the head are in `config` and `anatomy`
    base: "Source | None" = None  # the model without it
    _traces: dict[object, TrainingTrace] = field(default_factory=dict, compare=False)

    @property
    def name(self) -> str:
        return self.origin.name

    @property
    def unadapted(self) -> "Source":
        """The model that its files hold, which is the one that is quantized and cached."""
        return self.base or self

    @property
    def multimodal(self) -> bool:
        """Whether `config` is only the text model's part of the one that was published."""
        published = read_json(self.origin.folder / CONFIG_FILE)
        return any(key in published and not hasattr(self.config, key) for key in ("text_config", "vision_config"))

    @property
    def blindness(self) -> str:
        """Why it has no tower to read images with, or an empty string."""
        if not any("vision" in key or "text_config" in key for key in read_json(self.origin.folder / CONFIG_FILE)):
            return f"{self.name} is not an image-text model, so it cannot read images."
        if self.adapter and self.adapter.adapts_towers:
            return f"{self.adapter.path.parent} adapts the vision tower too. For images, merge it with PEFT."
        return f"{self.name} holds only a text model. For images, name the one that it was made from." * self.stored

    def earlier_revisions(self) -> list[str]:
        """What snugfit 0.1 recorded for these files. It could misread FP8 scales, so what it made of FP8 is redone."""
        return [] if is_fp8(quantization_of(self.origin)) else self.origin.earlier_revisions()

    def skeleton(self, dtype: str | None = None) -> Model:
        return build_skeleton(self.config, getattr(torch, dtype or self.anatomy.dtype), self.origin.trust_remote_code)

    def reshaped(self, vocab_size: int, untie: bool) -> "Source":
        """With that vocabulary, and with a head of its own if `untie` is set."""
        if vocab_size == self.anatomy.vocab_size and not untie:
            return self
        text = (config := copy.deepcopy(self.config)).get_text_config(decoder=True)
        if vocab_size != text.vocab_size and hasattr(text, "vocab_size_per_layer_input"):
            text.vocab_size_per_layer_input = vocab_size  # transformers resizes Gemma's second embedding too
        text.vocab_size = vocab_size
        if untie:
            config.tie_word_embeddings = text.tie_word_embeddings = False
        inspector = Inspector(replace(self, config=config).skeleton())
        if untie and inspector.anatomy.tied_head:
            raise InputError(f"The head of a {config.model_type} model cannot differ from its embedding.")
        return Source(self.origin, config, inspector.anatomy, inspector.measure, self.stored)

    def adapted(self, base: "Source", adapter: Adapter) -> "Source":
        """This is `base`, or what `adapter` has reshaped it to."""
        source = replace(self, adapter=adapter, base=base)
        return replace(source, imported=base.imported and source.with_schemes_of(base.imported))

    def with_schemes_of(self, stored: Anatomy) -> Anatomy:
        """Its anatomy, once its base is held as `stored`."""
        if not (self.adapter and self.adapter.overrides):
            return stored
        return with_base_schemes(self.anatomy, stored, self.adapter)

    def trace_training(self, tuning: Tuning, context: int, fusion: Fusion) -> TrainingTrace:
        key = tuning.for_trace(), context, fusion
        if key not in self._traces:
            self._traces[key] = trace_training(partial(self.skeleton, tuning.dtype), self.anatomy, *key)
        return self._traces[key]

    def tokenizer_origin(self) -> ModelFiles:
        """The adapter's folder if it has a tokenizer, which may have a new template or stop token. Else the model's."""
        if self.adapter and ((folder := self.adapter.path.parent) / TOKENIZER_CONFIG).is_file():
            return ModelFiles.local(folder)  # trust in the model does not extend to it
        return self.origin

    def tokenizer(self) -> Tokenizer | None:
        (origin := self.tokenizer_origin()).companions()
        tokenizer, rows = load_tokenizer(origin.folder, self.config, origin.trust_remote_code), self.anatomy.vocab_size
        added = tokenizer.added_tokens_decoder if tokenizer is not None and origin != self.origin else {}
        if beyond := [token.content for index, token in added.items() if index >= rows]:
            warnings.warn(
                f"The tokenizer in {origin.name} has {len(beyond):,} more than the {rows:,} tokens that {self.name} "
                f"knows, such as {beyond[0]!r:.60}. Text that holds them cannot be run.",
                stacklevel=1,
            )
        return tokenizer

    def require_tokenizer(self) -> Tokenizer:
        tokenizer = self.tokenizer()
        if tokenizer is None:
            raise InputError(f"{self.name} has no tokenizer files, so it cannot read text.")
        return tokenizer


def open_source(
    model: str | os.PathLike[str],
    dtype: str = "auto",
    trust_remote_code: bool = False,
    dtypes: Collection[str] = DTYPES,
) -> Source:
    """Downloads config.json and no weights. `dtypes` are those that the device supports."""
    origin = locate(model, trust_remote_code)
    marker = quantization_of(origin)
    stored = marker.get("quant_method") == "snugfit"
    _refuse_encoder(origin, config := read_config(origin))
    usual = (
        marker.get("dtype") if stored else weights_dtype(origin) if config.dtype is None and dtype == "auto" else None
    )
    resolved = resolve_dtype(config, dtype, usual, dtypes)
    inspector = Inspector(build_skeleton(config, resolved, trust_remote_code))
    return Source(origin, config, inspector.anatomy, inspector.measure, stored)


def _refuse_encoder(origin: ModelFiles, config: Config) -> None:
    """transformers would put a head for text on it, and that would write nonsense."""
    masked = config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and getattr(config, "is_decoder", None) is False
    writes = any(name.endswith(("CausalLM", "LMHeadModel")) for name in config.architectures or ["CausalLM"])
    if origin.has("1_Pooling/config.json") or (masked and not writes):
        raise InputError(
            f"{origin.name} is an embedding model or an encoder: it gives vectors, and cannot write text. "
            "snugfit.quantize_module can quantize it from Python."
        )
