"""An image-text model without its decoder. It runs up to where that would start, and gives what that would get.

So transformers' own code prepares an image, runs the tower and places the result, whatever the family.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from snugfit.formats.huggingface.reader import Checkpoint
from snugfit.kernels.reference import dense_matmul
from snugfit.modeling.skeleton import build_skeleton, compute_buffers, quiet, read_config
from snugfit.modeling.source import Source
from snugfit.modeling.text_model import decoder_path, tower_paths
from snugfit.modeling.tokenizer import Tokenizer
from snugfit.spec.anatomy import OUTER, Param
from snugfit.spec.errors import InputError, summarize
from snugfit.spec.progress import QUIET
from snugfit.vision.processors import load_processor
from snugfit.weights.install import aliases, install

PROCESSOR_FILES = ("preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json")
# What a decoder may be given. Anything else, such as a mask of its own for images, the engine has no place for.
_KNOWN = ("input_ids", "inputs_embeds", "position_ids", "cache_position", "deepstack_visual_embeds", "visual_pos_masks")


@dataclass(frozen=True)
class Seen:
    """The decoder's inputs for one image, with the markers around it."""

    embeddings: Tensor  # [tokens, hidden]. The markers' rows are NaN.
    additions: list[Tensor]  # [image's tokens, hidden], for the outputs of the first blocks (DeepStack)
    positions: Tensor | None  # [3, tokens], if they have an axis each for time, height and width (M-RoPE)


class _StopError(Exception):
    """Carries the decoder's keywords out of the model's forward."""


class _Decoder(nn.Module):
    """Stands in for the real one."""

    def __init__(self, real: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self.config, self.dtype, self.device = real.config, dtype, torch.device("cpu")
        self._width = real.get_input_embeddings().weight.shape[1]

    def get_input_embeddings(self) -> Any:
        return self.embed_tokens

    def embed_tokens(self, ids: Tensor) -> Tensor:
        return torch.full((*ids.shape, self._width), torch.nan, dtype=self.dtype, device=ids.device)

    def forward(self, *_: Any, **keywords: Any) -> NoReturn:
        raise _StopError(keywords)


class _Products(TorchFunctionMode):
    """In float32 on a processor that only emulates the model's dtype."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.functional.linear and len(args) == 3:
            return dense_matmul(*args)
        return func(*args, **kwargs or {})


class Tower:
    """Its tensors are on the meta device until `load`."""

    def __init__(self, source: Source) -> None:
        self._source = source
        if source.blindness:
            raise InputError(source.blindness)
        config, self.dtype = read_config(source.origin, text_only=False), getattr(torch, source.anatomy.dtype)
        self.model: Any = build_skeleton(config, self.dtype, source.origin.trust_remote_code, towers=True)
        if (path := decoder_path(self.model)) is None or not source.anatomy.standard_cache:
            self.refuse("its decoder is not a module of its own")
        self._path, self._names, towers = path, aliases(self.model), tuple(f"{p}." for p in tower_paths(self.model))
        tensors, real = self.model.state_dict(), self.model.get_submodule(path)
        self.params = tuple(
            Param(key, tuple(tensors[key].shape), str(tensors[key].dtype).removeprefix("torch."), OUTER)
            for key in self._names
            if key.startswith(towers)
        )
        self._rotary, self._decoder = getattr(real, "rotary_emb", None), _Decoder(real, self.dtype)

    def refuse(self, cause: str) -> NoReturn:
        raise InputError(f"snugfit runs the text of {self._source.name}, but not its images: {cause}.")

    def load(self) -> None:
        checkpoint = Checkpoint(
            self._source.origin, self.model, replace(self._source.anatomy, params=self.params), QUIET
        )
        compute_buffers(self.model)
        for param in self.params:
            install(self.model, self._names[param.name], checkpoint.read(param))

    def processor(self, tokenizer: Tokenizer) -> Any:
        origin = self._source.origin
        for name in filter(origin.has, PROCESSOR_FILES):
            origin.fetch(name)
        try:
            processor = load_processor(origin.folder, tokenizer, origin.trust_remote_code)
        except Exception as error:  # it may need a package that is not installed, such as torchvision
            self.refuse(f"its processor cannot be loaded ({summarize(error)})")
        if not getattr(processor, "image_token", None):
            self.refuse("it has no processor with a token for images")
        return processor

    def see(self, inputs: Mapping[str, Any]) -> Seen:
        """`inputs` are those of `prepare`."""
        real = self.model.get_submodule(self._path)
        self.model.set_submodule(self._path, self._decoder)
        try:
            with torch.no_grad(), quiet(), _Products():
                self.model(**inputs, use_cache=False)
        except _StopError as stop:
            given = stop.args[0]
        else:
            given = {}
        finally:
            self.model.set_submodule(self._path, real)
        masks = mask.values() if isinstance(mask := given.pop("attention_mask", None), dict) else [mask]
        if any(each is not None and each.dim() > 2 for each in masks):
            self.refuse("an image's tokens attend to each other in both directions")
        other = [key for key, value in given.items() if isinstance(value, Tensor | list | tuple) and key not in _KNOWN]
        if other or given.get("inputs_embeds") is None:
            self.refuse(f"its decoder takes them as {other[0] if other else 'tokens'}")
        positions = given.get("position_ids")
        axes = positions[-3:, 0] if positions is not None and positions.dim() == 3 else None
        return Seen(given["inputs_embeds"][0], [*(given.get("deepstack_visual_embeds") or ())], axes)

    def rotary_axes(self) -> Tensor:
        """Which of the three axes turns each column of the rotary tables. It needs `load`."""
        assert self._rotary is not None
        _, sines = self._rotary(torch.empty(0), torch.eye(3, dtype=torch.long)[:, None])
        axes: Tensor = sines[0].abs().argmax(0)
        return axes
