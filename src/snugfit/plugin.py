"""Has `from_pretrained` give stored models, and any model with a SnugfitConfig, to `snugfit.load`.

It takes effect when transformers is imported, so that `import snugfit` stays quick. A quantizer alone would not do:
transformers looks for its own files of weights first, and reads them with no regard for a limit.
"""

from functools import wraps
from types import ModuleType
from typing import Any

from wrapt import register_post_import_hook


def install() -> None:
    register_post_import_hook(_register, "transformers.quantizers.auto")
    register_post_import_hook(_divert, "transformers.modeling_utils")


def _register(_: ModuleType) -> None:
    from snugfit.hf.quantizer import register

    register()


def _divert(modeling: Any) -> None:
    from snugfit.hf.quantizer import METHOD, StoredModelError

    stock = modeling.PreTrainedModel.from_pretrained.__func__

    @wraps(stock)
    def from_pretrained(cls: type, pretrained_model_name_or_path: Any, *args: Any, **options: Any) -> Any:
        config = options.get("quantization_config")
        if (config.get("quant_method") if isinstance(config, dict) else getattr(config, "quant_method", "")) != METHOD:
            try:
                return stock(cls, pretrained_model_name_or_path, *args, **options)
            except StoredModelError:
                pass
        from snugfit.api import load
        from snugfit.hf.pretrained import load_pretrained

        positional = {"positional arguments": args} if args else {}
        return load_pretrained(load, cls, pretrained_model_name_or_path, options | positional)

    modeling.PreTrainedModel.from_pretrained = classmethod(from_pretrained)
