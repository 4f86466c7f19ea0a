"""Registers snugfit as one of transformers' quantization methods.

This is imported while transformers itself is, so it needs nothing from there but the quantizers.
"""

from typing import Any

from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from snugfit.spec.options import parse_options

METHOD = "snugfit"


class SnugfitConfig(QuantizationConfigMixin):
    """Has `from_pretrained` do what `snugfit.load` does with these keywords.

    With no `bits`, they are 4, or under a `memory` limit the most that fit. A stored model keeps its own, and a
    QLoRA adapter's base gets those that the adapter learned on.
    """

    def __init__(
        self,
        bits: int | str | None = None,
        *,
        memory: str | int | None = None,
        context: int | None = None,
        batch: int = 1,
        forward_tokens: int | None = None,
        cache_bits: int | str | None = "auto",
        page_cache: bool | None = None,
        method: str | None = None,
        group_size: int | None = None,
        layout: str | None = None,
        threads: int | None = None,
    ) -> None:
        self.quant_method = METHOD  # type: ignore[assignment]
        self.bits, self.method, self.group_size, self.layout = bits, method, group_size, layout
        self.memory, self.cache_bits, self.page_cache, self.threads = memory, cache_bits, page_cache, threads
        self.context, self.batch, self.forward_tokens = context, batch, forward_tokens
        parse_options(**self.keywords(stored=False))

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        """A stored model's config.json has other keys, which its manifest repeats."""
        known = vars(cls()).keys() - {"quant_method"}
        config = cls(**{key: value for key, value in (config_dict | kwargs).items() if key in known})
        return (config, {key: kwargs[key] for key in kwargs.keys() - known}) if return_unused_kwargs else config

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def keywords(self, stored: bool) -> dict[str, Any]:
        usual = "auto" if stored or self.memory is not None else 4
        settings = {key: value for key, value in vars(self).items() if key != "quant_method"}
        return settings | {"bits": usual if self.bits is None else self.bits}


class StoredModelError(Exception):
    """transformers was asked to load a stored model, whose files it cannot read."""


class Quantizer(HfQuantizer):
    """Tells Trainer and PEFT what a loaded model can do. It loads nothing: transformers would hold it to no limit."""

    def validate_environment(self, *args: Any, **kwargs: Any) -> None:
        raise StoredModelError

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True  # under an adapter


def register() -> None:
    register_quantization_config(METHOD)(SnugfitConfig)
    register_quantizer(METHOD)(Quantizer)


def declare_quantized(model: Any) -> None:
    model.hf_quantizer, model.is_quantized, model.quantization_method = Quantizer(SnugfitConfig()), True, METHOD
