"""Turns a prompt's text and pictures into tokens, of which an image's carry their embeddings."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from snugfit.modeling.source import Source
from snugfit.modeling.tokenizer import Tokenizer
from snugfit.runners.image_tokens import ImageToken
from snugfit.spec.errors import InputError, summarize
from snugfit.spec.vision import Vision
from snugfit.system.host import release_memory
from snugfit.vision.pictures import Picture
from snugfit.vision.processors import count_values, prepare
from snugfit.vision.tower import Tower

SMALLEST_PIXELS = 2**12


@dataclass(frozen=True)
class _Encoded:
    digest: str
    text: str  # that takes the place of the template's token for an image
    length: int  # of that, in tokens
    ids: list[int]  # of those that have embeddings
    rows: Tensor  # [ids, 1 + additions, hidden]
    positions: list[list[int]] | None  # of each on three axes, counted from the first


class ImageEncoder:
    """For one thread at a time. The tower loads with the first image."""

    def __init__(self, source: Source, tokenizer: Tokenizer, vision: Vision, context: int) -> None:
        self._source, self._tokenizer, self._vision, self._context = source, tokenizer, vision, context
        self._recent = OrderedDict[str, _Encoded]()  # by digest, so that a chat's next turn does not run the tower

    def tokens(
        self, text: str, pictures: Sequence[Picture], encode: Callable[[str], list[int]], check: Callable[[int], None]
    ) -> list[int]:
        """`text` has the template's token for each picture. `check` sees counts of tokens before the tower runs."""
        first, *rest = text.split(self._processor.image_token)
        if len(rest) != len(pictures):
            raise InputError(f"The chat template has placed {len(rest)} images, but there are {len(pictures)}.")
        found: list[_Encoded] = []
        for picture in reversed(pictures):  # the newest are likeliest to stay in a chat that is too long
            found.insert(0, self._encoded(picture, lambda length: check(length + sum(e.length for e in found))))
        ids = encode(first + "".join(each.text + after for each, after in zip(found, rest, strict=True)))
        kinds = {token for each in found for token in each.ids}
        places = [index for index, token in enumerate(ids) if token in kinds]
        if [ids[index] for index in places] != [token for each in found for token in each.ids]:
            raise InputError("The prompt has an image's tokens where there is no image.")
        shift = 0
        for each in found:
            own, places = places[: len(each.ids)], places[len(each.ids) :]
            start = own[0] + shift
            shift = shift if each.positions is None else start + max(map(max, each.positions)) - own[-1]
            for index, place in enumerate(own):
                axes = None if each.positions is None else ([start + n for n in each.positions[index]], self._axes)
                ids[place] = ImageToken(ids[place], (each.digest, index), each.rows, axes, shift)
        return ids

    @cached_property
    def _tower(self) -> Tower:
        (tower := Tower(self._source)).load()
        return tower

    @cached_property
    def _processor(self) -> Any:
        return self._tower.processor(self._tokenizer)

    @cached_property
    def _axes(self) -> Tensor:
        return self._tower.rotary_axes()

    def _encoded(self, picture: Picture, check: Callable[[int], None]) -> _Encoded:
        if (found := self._recent.get(picture.digest)) is None:
            try:
                found = self._encode(picture, check)
            finally:
                release_memory()
        check(found.length)
        self._recent[picture.digest] = found
        self._recent.move_to_end(picture.digest)
        while sum(each.length for each in self._recent.values()) > self._context:
            self._recent.popitem(last=False)
        return found

    def _encode(self, picture: Picture, check: Callable[[int], None]) -> _Encoded:
        ids = (inputs := self._inputs(picture))["input_ids"][0]
        check(len(ids))
        release_memory()
        seen = self._tower.see(inputs)
        own = ~seen.embeddings.isnan().all(1)
        rows = torch.stack([seen.embeddings[own], *seen.additions], 1)
        if not (len(rows) and rows.isfinite().all()):
            raise InputError(f"The embeddings of {picture.name} are not finite. Try --dtype bfloat16 or float32.")
        if seen.positions is not None and (own.nonzero()[:, 0].diff() > 1).any():
            self._tower.refuse("an image has positions of its own, and markers among its tokens")
        positions = (
            None if seen.positions is None else (seen.positions[:, own] - seen.positions[:, own].min()).T.tolist()
        )
        text = str(self._tokenizer.decode(ids, clean_up_tokenization_spaces=False))
        return _Encoded(picture.digest, text, len(ids), ids[own].tolist(), rows, positions)

    def _inputs(self, picture: Picture) -> dict[str, Any]:
        """Scaled down until the tower has room for it."""
        pixels = self._vision.pixels
        while pixels >= SMALLEST_PIXELS:
            image = picture.decode(pixels)
            try:
                inputs = prepare(self._processor, image, self._tower.dtype)
            except ValueError as error:
                raise InputError(f"The model cannot take {picture.name}: {summarize(error)}") from error
            if count_values(inputs) <= self._vision.values:
                return inputs
            pixels = image.width * image.height * 3 // 4
            del inputs
        raise InputError(f"In its shape, {picture.name} needs more memory than the plan has for an image. Crop it.")
