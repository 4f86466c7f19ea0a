"""The compiled CPU kernel, where the install could build it."""

# torch comes first so that the kernel binds to the OpenMP runtime torch loaded, and shares its threads.
import torch
from torch import Tensor

from snugfit.quant.packed import PackedWeight

try:
    from snugfit.kernels import _native

    INSTRUCTION_SETS = tuple(_native.instruction_sets())  # fastest first; the last is the scalar twin
except ImportError:
    INSTRUCTION_SETS = ()

_DTYPES = {torch.float32: 0, torch.bfloat16: 1}


def activation_terms(bits: int) -> int:
    """int8 terms per activation. One term's rounding error would rival that of wide weights."""
    return 1 if bits <= 5 else 2


def matmul(x: Tensor, weight: PackedWeight, bias: Tensor | None, instruction_set: str) -> Tensor:
    """[..., cols] to [..., rows], in x's dtype."""
    if x.dtype not in _DTYPES:
        return matmul(x.float(), weight, bias, instruction_set).to(x.dtype)
    if x.shape[-1] != weight.cols or not (x.is_cpu and weight.codes.is_cpu):
        raise ValueError(f"cannot multiply {tuple(x.shape)} on {x.device} by a {weight.shape} packed weight")
    if bias is not None:
        bias = bias.to("cpu", torch.float32).expand(weight.rows).contiguous()
    x = x.contiguous()
    y = x.new_empty((*x.shape[:-1], weight.rows))
    scheme = weight.scheme
    call = (
        x.data_ptr(),
        y.data_ptr(),
        0 if bias is None else bias.data_ptr(),
        x.numel() // weight.cols,
        _DTYPES[x.dtype],
        activation_terms(scheme.bits),
        torch.get_num_threads(),
    )
    operand = (
        weight.codes.data_ptr(),
        weight.scales.data_ptr(),
        weight.zeros.data_ptr(),
        0 if weight.channel_scales is None else weight.channel_scales.data_ptr(),
        weight.rows,
        weight.cols,
        scheme.group_cols(weight.cols),
        scheme.bits,
        scheme.float_zeros,
    )
    _native.matmul(instruction_set, call, operand)
    return y
