"""Notices when modules are no longer what a native program was built from."""

import copy
from collections.abc import Callable, Hashable, Iterable
from typing import Any, Generic, TypeVar

import torch
from torch import nn
from torch.nn.modules import module as modules

from snugfit.weights.weight_tensor import WeightTensor

T = TypeVar("T")

# Hooks that neither change nor show a result. transformers leaves the first once hidden states were asked for.
_IDLE_HOOKS = (
    "output_capturing_hook",
    "_inputs_in_rows",
    "_check_finite",
    "_share_logits",
    "_forget",
    "_send_inputs",
    "_send_outputs",
)
_PEFT_SWITCHES = ("_active_adapter", "_disable_adapters", "scaling")
# Specs are read from modules' numbers and switches, but for these, and from these settings of their configs.
_FREE_ATTRIBUTES = ("training", "layer_idx", "gradient_checkpointing", "vocab_size", "padding_idx")
_SETTINGS = """num_hidden_layers is_causal use_bidirectional_attention sliding_window layer_types rope_parameters
    clip_qkv final_logit_softcapping logits_scaling"""


class Replacement:
    """Its `forward` takes the place of a module's, and computes the same."""


def is_hooked(module: nn.Module) -> bool:
    """Whether it has hooks that could change or observe its result."""
    if not (module._forward_pre_hooks or module._forward_hooks):
        return False
    hooks = *module._forward_pre_hooks.values(), *module._forward_hooks.values()
    return any(getattr(getattr(hook, "func", hook), "__name__", "") not in _IDLE_HOOKS for hook in hooks)


def replacement_of(module: nn.Module) -> Replacement | None:
    owner = getattr(vars(module).get("forward"), "__self__", None)
    return owner if isinstance(owner, Replacement) else None


def is_intercepted(module: nn.Module) -> bool:
    return ("forward" in vars(module) and not replacement_of(module)) or is_hooked(module)


class Programs(Generic[T]):
    """Keeps what is built from a module's weights, until those change.

    The kernel does the work of every module under `root`, but for linear layers and those under the paths `called`,
    which Python can call. So nothing is built while one of the others is replaced, altered, hooked or in training mode.
    """

    def __init__(self, root: nn.Module, called: Iterable[str] = (), exempt: Iterable[nn.Module] = ()) -> None:
        """The `exempt` modules may be intercepted: the caller sees to them."""
        inside, self._exempt = tuple(f"{path}." for path in called), list(exempt)
        self._places: list[tuple[nn.Module, str, nn.Module | None]] = []  # (parent, name, the module if it must stay)
        for path, module in root.named_modules(remove_duplicate=False):
            parent, _, name = path.rpartition(".")
            if path and not f"{parent}.".startswith(inside):
                callable_ = type(module) is nn.Linear or f"{path}." in inside
                self._places.append((root.get_submodule(parent), name, None if callable_ else module))
        self._root = root
        self._settings = _settings([root, *(module for *_, module in self._places if module is not None)])
        self._state: list[object] | None = None
        self._built: dict[Hashable, T | None] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_state": None, "_built": {}}  # a copy must not use this one's addresses

    def refresh(self) -> bool:
        """Whether the kernel may run."""
        altered = any(vars(owner).get(name) != value for owner, name, value in self._settings)
        if altered or modules._global_forward_hooks or modules._global_forward_pre_hooks:
            return False
        state: list[object] = []
        _note_tensors(self._root, state)
        for parent, name, fixed in self._places:
            module = parent._modules.get(name)
            if module is None or (fixed is not None and not self._is_usable(module, fixed)):
                return False
            state += module, fixed is None and is_intercepted(module)
            _note_tensors(module, state)
        if state != self._state:
            self._state, self._built = state, {}
        return not self._root.training

    def get(self, key: Hashable, build: Callable[[], T | None]) -> T | None:
        """Call `refresh` first, whenever the modules may have changed."""
        if key not in self._built:
            self._built[key] = build()
        return self._built[key]

    def _is_usable(self, module: nn.Module, fixed: nn.Module) -> bool:
        return module is fixed and not module.training and (not is_intercepted(module) or module in self._exempt)


def _settings(fixed: list[nn.Module]) -> list[tuple[object, str, object]]:
    """(owner, name, value)"""
    found: list[tuple[object, str, object]] = []
    for module in fixed:
        numbers = ((name, value) for name, value in vars(module).items() if isinstance(value, int | float))
        found += ((module, name, value) for name, value in numbers if name[0] != "_" and name not in _FREE_ATTRIBUTES)
    configs = {id(config): config for module in fixed if (config := vars(module).get("config")) is not None}
    return found + [(c, name, copy.copy(vars(c).get(name))) for c in configs.values() for name in _SETTINGS.split()]


def _note_tensors(module: nn.Module, state: list[object]) -> None:
    for tensor in (*module._parameters.values(), *module._buffers.values()):
        if isinstance(tensor, WeightTensor):
            state += tensor.matrix, tensor.matrix.adapter, tensor.flipped
        elif tensor is not None:
            state += tensor.data_ptr(), tensor.dtype


def fingerprint(model: nn.Module) -> list[object]:
    """It changes with any weight, module, hook or PEFT adapter."""
    found: list[object] = []
    for path, module in model.named_modules():
        own = vars(module)
        found += id(module), module.training, *module._forward_hooks, *module._forward_pre_hooks
        found += id(own.get("forward")), repr([own[name] for name in _PEFT_SWITCHES if name in own])
        for tensor in filter(torch.is_tensor, module._parameters.values()):
            found += id(tensor), *_contents(tensor, sampled="lora_" in path)
    return found


def _contents(tensor: Any, sampled: bool) -> list[object]:
    """Writes through `.data` leave no trace, so an adapter, which PEFT may swap in that way, has values `sampled`."""
    if isinstance(tensor, WeightTensor):
        return []
    found = [tensor.data_ptr(), tensor.dtype, tensor.is_inference() or tensor._version]
    return [*found, tensor.detach().flatten()[:: max(tensor.numel() // 8, 1)].tolist()] if sampled else found


def tensor_at(root: nn.Module, path: str) -> Any:
    """None if the module has none by that name."""
    owner, _, name = path.lstrip(".").rpartition(".")
    return getattr(root.get_submodule(owner), name, None)
