"""transformers' processors, which cut an image into a tower's input and say which tokens stand for it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from transformers import AutoProcessor, processing_utils
from transformers.video_processing_utils import VideoProcessorMixin

from snugfit.modeling.skeleton import quiet
from snugfit.modeling.tokenizer import Tokenizer


def load_processor(folder: Path, tokenizer: Tokenizer, trust_remote_code: bool) -> Any:
    """It shares the `tokenizer`. It has no real processor for videos, which would need torchvision."""
    # Without torchvision, transformers cannot find this class to check the type of one.
    vars(processing_utils.transformers_module).setdefault("VideoProcessorMixin", VideoProcessorMixin)
    parts = {"tokenizer": tokenizer, "video_processor": VideoProcessorMixin()}
    with quiet():
        return AutoProcessor.from_pretrained(folder, trust_remote_code=trust_remote_code, **parts)


def prepare(processor: Any, image: Image.Image, dtype: torch.dtype) -> dict[str, Any]:
    """The model's keywords for a text that is only this image."""
    with quiet():
        found = processor(text=[processor.image_token], images=[[image]], add_special_tokens=False, return_tensors="pt")
    return dict(found.to(dtype))


def count_values(inputs: Mapping[str, Any]) -> int:
    return sum(each.numel() for each in inputs.values() if isinstance(each, Tensor) and each.is_floating_point())
