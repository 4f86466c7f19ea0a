"""HCCL as gloo on the host: each collective is given the same bytes as CPU tensors."""

import ctypes

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only

OPERATORS = """allreduce_ broadcast_ allgather_ _allgather_base_ allgather_into_tensor_coalesced_ _reduce_scatter_base_
    reduce_scatter_tensor_coalesced_ send recv_ barrier"""
REDUCED = {torch.int8, torch.int16, torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float32}

_library = torch.library.Library("c10d", "IMPL")


def _on_host(tensor):
    if not tensor.is_contiguous():
        raise RuntimeError("HCCL takes only contiguous tensors")
    if not tensor.numel():
        return tensor.cpu()
    memory = (ctypes.c_ubyte * tensor.nbytes).from_address(tensor.data_ptr())
    memory.owner = tensor  # a send may outlive its caller's reference
    return torch.frombuffer(memory, dtype=tensor.dtype).view(tensor.shape)


def _through_gloo(name):
    operator = getattr(torch.ops.c10d, name).default

    def run(*arguments):
        originals = {}

        def view(tensor):
            unlisted = (
                tensor.dtype in (torch.uint8, torch.int64)
                if "allgather" in name
                else "reduce" in name and tensor.dtype not in REDUCED
            )
            if unlisted:
                raise RuntimeError(f"Ascend does not list {tensor.dtype} for {name}")
            alias = _on_host(tensor)
            originals[id(alias)] = tensor, alias
            return alias

        result = operator(*tree_map_only(torch.Tensor, view, arguments))
        return tree_map_only(torch.Tensor, lambda alias: originals[id(alias)][0], result)

    return run


def register():
    for name in OPERATORS.split():
        _library.impl(name, _through_gloo(name), "PrivateUse1", allow_override=True)
    dist.Backend.register_backend("hccl", dist.ProcessGroupGloo, devices=["npu"])
