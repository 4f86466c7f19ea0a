"""Routes `from_pretrained` to `snugfit.load` for stored models, and for any model with a SnugfitConfig.

It takes effect when transformers is imported, so that `import snugfit` stays quick. A quantizer alone would not do:
transformers looks for its own files of weights first, and reads them with no regard for a limit.
"""

import sys
from collections.abc import Callable
from functools import partial, wraps
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any


def install() -> None:
    _after_import("transformers.quantizers.auto", _register)
    _after_import("transformers.modeling_utils", _wrap_from_pretrained)


def _after_import(name: str, hook: Callable[[ModuleType], None]) -> None:
    """wrapt has this too, but it imports asyncio, which would add half to the time of `snugfit --help`."""
    if name in sys.modules:
        hook(sys.modules[name])
    else:
        sys.meta_path.insert(0, _ImportHook(name, hook))


class _ImportHook:
    """A meta path finder that delegates to the others, and runs `hook` after the module's first import."""

    def __init__(self, name: str, hook: Callable[[ModuleType], None]) -> None:
        self._name, self._hook, self._asking, self._done = name, hook, False, False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self._name or self._asking or self._done:
            return None
        self._asking = True
        try:
            spec = find_spec(name)
        finally:
            self._asking = False
        if spec and (loader := spec.loader):
            loader.exec_module = partial(self._execute, loader.exec_module)  # type: ignore[method-assign]
        return spec

    def _execute(self, execute: Callable[[ModuleType], None], module: ModuleType) -> None:
        execute(module)
        if module.__name__ == self._name and not self._done:  # one loader may serve a whole archive
            self._done = True
            self._hook(module)


def _register(_: ModuleType) -> None:
    from snugfit.modeling.quantizer import register

    register()


def _wrap_from_pretrained(modeling: Any) -> None:
    from snugfit.modeling.quantizer import METHOD, StoredModelError

    stock = modeling.PreTrainedModel.from_pretrained.__func__

    @wraps(stock)
    def from_pretrained(cls: type, pretrained_model_name_or_path: Any, *args: Any, **options: Any) -> Any:
        config = options.get("quantization_config")
        if (config.get("quant_method") if isinstance(config, dict) else getattr(config, "quant_method", "")) != METHOD:
            adapter = (options.get("adapter_kwargs") or {}).get("_adapter_model_path") or pretrained_model_name_or_path
            try:
                result = stock(cls, pretrained_model_name_or_path, *args, **options)
            except StoredModelError:
                pass
            else:
                if getattr(result[0] if isinstance(result, tuple) else result, "_hf_peft_config_loaded", False):
                    from snugfit.integrations.from_pretrained import warn_of_other_base

                    warn_of_other_base(adapter, options)
                return result
        from snugfit.api import load
        from snugfit.integrations.from_pretrained import load_pretrained

        positional = {"positional arguments": args} if args else {}
        return load_pretrained(load, cls, pretrained_model_name_or_path, options | positional)

    modeling.PreTrainedModel.from_pretrained = classmethod(from_pretrained)
