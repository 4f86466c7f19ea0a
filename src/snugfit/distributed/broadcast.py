"""Broadcast and gather of raw bytes. torch's collectives for objects are avoided because they use pickle."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def broadcast(message: bytearray | None, group: Any = None) -> bytearray:
    """Only the group's first rank passes a `message`. Every rank returns it."""
    size = torch.tensor([len(message or b"")], device="cpu")
    dist.broadcast(size, group=group, group_src=0)
    message = message or bytearray(int(size))
    dist.broadcast(_as_tensor(message), group=group, group_src=0)
    return message


def gather(message: bytearray) -> list[bytearray]:
    """Rank 0 gets every rank's message, and the others get an empty list."""
    sizes = torch.zeros(dist.get_world_size(), dtype=torch.int64, device="cpu")
    sizes[dist.get_rank()] = len(message)
    dist.all_reduce(sizes)
    longest = int(sizes.max())
    found = [] if dist.get_rank() else [bytearray(longest) for _ in sizes]
    dist.gather(_as_tensor(message.ljust(longest)), [*map(_as_tensor, found)] or None, dst=0)
    return [each[:size] for each, size in zip(found, sizes.tolist(), strict=False)]


def _as_tensor(message: bytearray) -> Tensor:
    return torch.frombuffer(message, dtype=torch.uint8)
