"""Tokens that stand for part of an image, and what a forward pass does differently for them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from snugfit.modeling.skeleton import find_blocks
from snugfit.runners.step import Span

Table = tuple[Tensor, Tensor]  # cosines and sines, [1, tokens, width]


class ImageToken(int):
    """It equals only the same token of the same image, so the prefix cache tells images apart."""

    key: tuple[str, int]  # the image's digest, and which of its tokens this is
    rows: Tensor  # the image's [tokens, layers, hidden]: embeddings, and what is added after each of the first blocks
    axes: tuple[list[int], Tensor] | None  # in M-RoPE, its three positions, and which one each rotary column takes
    shift: int  # what is added to the positions of the text after its image

    def __new__(
        cls, token: int, key: tuple[str, int], rows: Tensor, axes: tuple[list[int], Tensor] | None, shift: int
    ) -> "ImageToken":
        self = super().__new__(cls, token)
        self.key, self.rows, self.axes, self.shift = key, rows, axes, shift
        return self

    def __getnewargs__(self) -> tuple[Any, ...]:
        return int(self), self.key, self.rows, self.axes, self.shift

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ImageToken) and other.key == self.key

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = int.__hash__


def depth_of(spans: Sequence[Span]) -> int:
    """How many layers of their images' rows the spans have, or 0 if they have no image."""
    found = (token for span in spans if span.images for token in span.tokens if isinstance(token, ImageToken))
    return next((token.rows.shape[1] for token in found), 0)


def put_rows(hidden: Tensor, tokens: Sequence[int], layer: int) -> None:
    """Into [tokens, hidden]: layer 0 replaces the embeddings, and a later one is added."""
    if own := [(index, token) for index, token in enumerate(tokens) if isinstance(token, ImageToken)]:
        places = torch.tensor([index for index, _ in own]).to(hidden.device)
        rows = torch.stack([token.rows[token.key[1], layer] for _, token in own]).to(hidden)
        (hidden.index_add_ if layer else hidden.index_copy_)(0, places, rows)


def span_table(span: Span, rotary: Callable[[list[int]], Table]) -> Table:
    """Of its tokens and branches. `rotary` gives the table of plain positions."""
    shift, columns, positions = span.shift, None, []
    for place, token in enumerate(span.tokens, span.past):
        if span.images and isinstance(token, ImageToken) and token.axes:
            (own, columns), shift = token.axes, token.shift
            positions.append(own)
        else:
            positions.append([place + shift] * 3)
    positions += [[branch.position + shift] * 3 for branch in span.branches]
    if columns is None:
        return rotary([own[0] for own in positions])
    cosines, sines = map(
        torch.stack, zip(*(rotary([own[axis] for own in positions]) for axis in range(3)), strict=True)
    )
    index = columns.to(cosines.device).expand(1, *cosines.shape[1:])
    return cosines.gather(0, index)[0], sines.gather(0, index)[0]


def is_plain(span: Span) -> bool:
    return not (span.shift or depth_of([span]))


@contextmanager
def images_in_forward(model: Any, span: Span) -> Iterator[None]:
    """For a call of transformers' forward on this span alone."""

    def place(layer: int, module: Any, inputs: Any, output: Any) -> None:
        put_rows((output[0] if isinstance(output, tuple) else output)[0], span.tokens, layer)

    def turn(module: Any, inputs: Any, keywords: dict[str, Any], output: Table) -> Table:
        like = output[0].new_empty(0)
        return span_table(span, lambda positions: module.forward(like, torch.tensor([positions]).to(like.device)))

    with ExitStack() as hooks:
        modules = [model.get_input_embeddings(), *find_blocks(model).values()][: depth_of([span])]
        for layer, module in enumerate(modules):
            hooks.enter_context(module.register_forward_hook(partial(place, layer)))
        if span.shift or any(isinstance(token, ImageToken) and token.axes for token in span.tokens):
            hooks.enter_context(model.get_decoder().rotary_emb.register_forward_hook(turn, with_kwargs=True))
        yield
