"""PyTorch's `.bin` checkpoints. Only their table of tensors is unpickled, by torch's weights-only reader."""

import pickle
import zipfile
from pathlib import Path

import torch
from torch import Tensor

from snugfit.io.tensors import FileTensor, OpenFile
from snugfit.spec.errors import InputError, summarize
from snugfit.spec.scheme import ITEM_BYTES


def open_pickled(path: Path) -> dict[str, tuple[FileTensor, bool]]:
    """Each tensor as the file holds it, and whether that is the transpose of what was saved."""
    file = OpenFile(path)
    if not zipfile.is_zipfile(path):
        raise InputError(
            f"{path} is cut short, or was saved by a torch older than 1.6 in a form that must be read whole. "
            "Download it again, or save the model again with transformers."
        )
    try:
        table = torch.load(path, map_location="meta", weights_only=True)
    except pickle.UnpicklingError as error:
        raise InputError(f"{path} holds Python objects besides tensors, and snugfit does not load those.") from error
    except Exception as error:
        raise InputError(f"{path} is damaged: {summarize(error)}") from error
    if not isinstance(table, dict):
        raise InputError(f"{path} is not a state dict.")
    return {name: _locate(file, name, tensor) for name, tensor in table.items() if isinstance(tensor, Tensor)}


def _locate(file: OpenFile, name: str, tensor: Tensor) -> tuple[FileTensor, bool]:
    dtype = str(tensor.dtype).removeprefix("torch.")
    flipped = not tensor.is_contiguous() and tensor.dim() >= 2
    stored = tensor.mT if flipped else tensor
    start = getattr(tensor.untyped_storage(), "_checkpoint_offset", None)
    if start is None or dtype not in ITEM_BYTES or not stored.is_contiguous():
        raise InputError(f"{name} in {file.path} is stored in a layout that snugfit cannot read in pieces.")
    offset = start + int(tensor.storage_offset()) * tensor.element_size()
    return FileTensor(file, offset, tuple(stored.shape), dtype), flipped
