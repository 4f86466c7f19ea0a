"""The largest image that a context has room for, and the memory that the tower takes for it."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from PIL import Image

from snugfit.modeling.dry_run import FusedAttention, LiveBytes
from snugfit.modeling.source import Source
from snugfit.spec.errors import InputError, summarize
from snugfit.spec.vision import MOST_READ_PIXELS, Vision
from snugfit.vision.processors import count_values, prepare
from snugfit.vision.tower import Tower

FEWEST_PIXELS, CONTEXT_SHARE = 2**16, 3 / 4  # an image leaves a quarter of the context for text
_NO_CHECKS = "TRANSFORMERS_DISABLE_TORCH_CHECK"
ASPECTS = (1, 4 / 3, 3)  # a processor that cuts tiles may cut most of any of them


def measure_vision(source: Source, context: int) -> Vision:
    """Raises InputError if snugfit cannot give the model images. It reads no weights."""
    tower = Tower(source)
    processor = tower.processor(source.require_tokenizer())

    def inputs(pixels: int, aspect: float = 1) -> dict[str, Any]:
        size = int(math.sqrt(pixels * aspect)), int(math.sqrt(pixels / aspect))
        return prepare(processor, Image.new("RGB", size, "olive"), tower.dtype)

    def tokens(pixels: int) -> int:
        return int(inputs(pixels)["input_ids"].numel())

    try:
        pixels, count = FEWEST_PIXELS, tokens(FEWEST_PIXELS)
        while pixels < MOST_READ_PIXELS and (more := tokens(2 * pixels)) <= max(CONTEXT_SHARE * context, count):
            pixels, count = 2 * pixels, more
        largest = inputs(pixels, max(ASPECTS, key=lambda aspect: count_values(inputs(pixels, aspect))))
        with _without_value_checks(), FusedAttention("any"), LiveBytes() as live:
            seen = tower.see(largest)
    except InputError:
        raise
    except Exception as error:
        tower.refuse(f"their memory cannot be worked out on shapes alone ({summarize(error)})")
    sizes = sum(param.nbytes for param in tower.params), max(live.series)
    row_bytes = seen.embeddings[0].nbytes * (1 + len(seen.additions))
    return Vision(pixels, largest["input_ids"].numel(), count_values(largest), *sizes, row_bytes)


@contextmanager
def _without_value_checks() -> Iterator[None]:
    """transformers counts an image's tokens, which have no values in a dry run."""
    usual, os.environ[_NO_CHECKS] = os.environ.get(_NO_CHECKS), "1"
    try:
        yield
    finally:
        del os.environ[_NO_CHECKS]
        os.environ.update({} if usual is None else {_NO_CHECKS: usual})
