"""Matches the rest of an adapter to its model: saved modules, LoRA on an embedding, and trained tokens.

They give some of the model's tensors other values. They may also resize the vocabulary, and untie the head.
"""

import re
import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from snugfit.formats.peft.names import MAGNITUDES, PREFIX, own_names, scale_of
from snugfit.io.tensors import FileTensor
from snugfit.modeling.skeleton import MAX_COUNTS
from snugfit.modeling.source import Source
from snugfit.spec.anatomy import Param
from snugfit.spec.errors import InputError
from snugfit.spec.tuning import Lora, Override
from snugfit.weights.install import aliases

DOWN, UP, TOKEN_ROWS = "lora_embedding_A", "lora_embedding_B", "token_adapter.trainable_tokens_delta"
_WRAPPERS = re.compile(r"\.(base_layer|token_adapter|original_module|modules_to_save)(?=\.)")


class Overrides:
    """`source` is the model as the adapter changes it, and `found` has its tensors that get other values.

    With `untie`, a head that is the embedding too becomes a tensor of its own in any case.
    """

    def __init__(
        self, tensors: Mapping[str, FileTensor], config: Mapping[str, Any], base: Source, folder: Path, untie: bool
    ) -> None:
        self._tensors, self._config, self._base, self._folder = tensors, config, base, folder
        model = base.skeleton()
        self._first = {name: first for first, names in aliases(model).items() for name in names}
        self._params = {param.name: param for param in base.anatomy.params}
        modules = {module: f"{name}.weight" for name, module in model.named_modules()}
        self._embedding = modules.get(model.get_input_embeddings(), "")
        self._head = modules.get(model.get_output_embeddings(), "")
        self._tied = self._first.get(self._embedding, 0) == self._first.get(self._head, 1)
        self._shared: dict[str, str] = {}  # keys that are loaded into the base's tensors, and so into their ties too
        self._own: dict[str, Override] = {}  # by each name of a tied tensor
        for key in tensors:
            self._read(key)
        self._share_tokens()
        untie = self._tied and (untie or self._of(self._embedding) != self._of(self._head))
        self.source = base.reshaped(self._vocab_size(), untie)
        changed = ((param, self._of(param.name)) for param in self.source.anatomy.params)
        self.found = {param.name: override for param, override in changed if self._changes(param, override)}
        if lost := [name for name in self._own if name not in (*self.found, self._embedding, self._head)]:
            raise InputError(f"{folder} gives {lost[0]} values of its own, but {base.name} ties it to another tensor.")

    def _read(self, key: str) -> None:
        name = key.removeprefix(PREFIX)
        if name.endswith((f".{UP}", f".{MAGNITUDES}")):
            if f"{key.rpartition('.')[0]}.{DOWN}" not in self._tensors:
                raise InputError(f"{self._folder} holds {key[:200]} without the rest of its layer.")
        elif name.endswith(f".{DOWN}"):
            self._add(f"{name.removesuffix(DOWN)}weight", lora=self._lora(key.removesuffix(f".{DOWN}")))
        elif name.endswith(f".{TOKEN_ROWS}"):
            module = name.removesuffix(f".{TOKEN_ROWS}")
            self._add(f"{module}.weight", token_rows=key, tokens=self._tokens(module))
        elif self._is_own_copy(name):
            self._add(_WRAPPERS.sub("", name), saved=key)
        else:
            self._shared[self._first[self._match(_WRAPPERS.sub("", name))]] = key

    def _match(self, name: str) -> str:
        if found := next((each for each in own_names(name) if each in self._first), None):
            return found
        raise InputError(f"{self._folder} was made for another model: {self._base.name} has no tensor {name[:200]}.")

    def _add(self, name: str, **parts: Any) -> None:
        name = self._match(name)
        self._own[name] = replace(self._own.get(name, Override(self._first[name])), **parts)

    def _of(self, name: str) -> Override:
        own = self._own.get(name) or Override(self._first.get(name, name))
        return replace(own, saved=own.saved or self._shared.get(own.base, ""))

    def _is_own_copy(self, name: str) -> bool:
        """PEFT trains a copy of a module to save, which so leaves its tie unless the config keeps that."""
        plain, ties = _WRAPPERS.sub("", name), self._tied and self._config.get("ensure_weight_tying")
        if ".original_module." in name or (ties and self._match(plain) in (self._embedding, self._head)):
            return False
        saved = self._config.get("modules_to_save") or ()
        return any(f"{module}." in plain for module in ([saved] if isinstance(saved, str) else saved))

    def _lora(self, key: str) -> Lora:
        rank = next(iter(self._tensors[f"{key}.{DOWN}"].shape), 0) or 1
        scale = scale_of(self._config, key.removeprefix(PREFIX), rank, self._folder)
        return Lora(key, rank, scale, bool(self._config.get("use_dora")))

    def _tokens(self, module: str) -> tuple[int, ...]:
        tokens = self._config.get("trainable_token_indices")
        if isinstance(tokens, dict):  # a tied head that it does not name has the embedding's
            names = module, self._embedding.removesuffix(".weight")
            tokens = next((tokens[each] for name in names for each in tokens if name.endswith(each)), None)
        most = MAX_COUNTS["vocab_size"]
        if not (isinstance(tokens, list) and tokens and all(type(each) is int and 0 <= each < most for each in tokens)):
            raise InputError(f"{self._folder} has no valid trainable_token_indices for {module[:200]}.")
        return tuple(tokens)

    def _share_tokens(self) -> None:
        """A tied head has the embedding's trained tokens, unless it has other ones or is a copy."""
        embedding, head = (self._own.get(name) or Override("") for name in (self._embedding, self._head))
        if self._tied and embedding.tokens and not head.saved and head.tokens in ((), embedding.tokens):
            self._add(self._head, token_rows=embedding.token_rows, tokens=embedding.tokens)

    def _vocab_size(self) -> int:
        """The rows of what was saved. Trained tokens alone show only how many there are at least."""
        sizes, least = [], self._base.anatomy.vocab_size
        for name in filter(self._first.__contains__, (self._embedding, self._head)):
            own, rows = self._of(name), self._params[self._first[name]].shape[0]
            shapes = [self._tensors[own.saved].shape[:1]] if own.saved else []
            shapes += [self._tensors[f"{own.lora.key}.{DOWN}"].shape[1:]] if own.lora else []
            sizes += [shape[0] + self._base.anatomy.vocab_size - rows for shape in shapes if shape]
            least = max([least, *(token + 1 for token in own.tokens if token >= rows)])
        if not 0 < (size := sizes[0] if sizes else least) <= MAX_COUNTS["vocab_size"]:
            raise InputError(f"{self._folder} has an embedding for {size:,} tokens.")
        return size

    def _changes(self, param: Param, override: Override) -> bool:
        """Whether `param` differs from the base's. Raises unless the adapter's tensors fit it."""
        old = self._params[override.base]
        if override == Override(param.name) and old.shape == param.shape:
            return False
        by_token = override.lora or override.tokens
        has_rows = len(param.shape) in ((2,) if by_token else (1, 2)) and old.shape[1:] == param.shape[1:]
        if (by_token or not override.saved) and (param.transposed or not has_rows):
            raise InputError(f"{self._folder} changes tokens in {param.name}, which has no row for each token.")
        for key, shape in _shapes(param, override).items():
            if (found := getattr(self._tensors.get(key), "shape", None)) != shape:
                raise InputError(
                    f"{self._folder} was made for another model: its {key[:200]} is {found}, "
                    f"but {param.name} calls for {shape}."
                )
        if override.tokens and max(override.tokens) >= param.rows:
            raise InputError(f"{self._folder} trains token {max(override.tokens):,}, which {param.name} does not have.")
        if not override.saved and (missing := len({*range(old.shape[0], param.shape[0])} - {*override.tokens})):
            warnings.warn(
                f"{self._folder} does not hold {missing:,} new rows of {param.name}, so they are the mean of the old "
                "ones, as in transformers. PEFT saves them all if the layer is in modules_to_save.",
                stacklevel=1,
            )
        return True


def _shapes(param: Param, override: Override) -> dict[str, tuple[int, ...] | None]:
    """Of the adapter's tensors for it. None is for one that must be absent."""
    shapes: dict[str, tuple[int, ...] | None] = {override.saved: param.shape} if override.saved else {}
    if lora := override.lora:
        shapes |= {f"{lora.key}.{DOWN}": (lora.rank, param.rows), f"{lora.key}.{UP}": (param.cols, lora.rank)}
        shapes[f"{lora.key}.{MAGNITUDES}"] = (param.cols,) if lora.dora else None
    if override.tokens:
        shapes[override.token_rows] = (len(override.tokens), param.cols)
    return shapes
