"""Other libraries' quantized layers, put in place of a model's block linears."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

GROUP_SIZE = 64


def replace_linears(model: PreTrainedModel, make: Callable[[nn.Linear], nn.Module]) -> list[nn.Module]:
    """The head stays dense, as these libraries leave it. Returns the new layers."""
    made = []
    for name in [name for name, module in model.named_modules() if isinstance(module, nn.Linear | Conv1D)]:
        module = model.get_submodule(name)
        if module is not model.get_output_embeddings():
            made.append(make(_as_linear(module)))
            model.set_submodule(name, made[-1])
    return made


def _as_linear(module: nn.Module) -> nn.Linear:
    if isinstance(module, nn.Linear):
        return module
    linear = nn.Linear(*module.weight.shape, device="meta")
    linear.weight, linear.bias = nn.Parameter(module.weight.T.contiguous()), module.bias
    return linear


def hqq(bits: int, linear: nn.Linear) -> nn.Module:
    from hqq.core.quantize import BaseQuantizeConfig, HQQLinear

    config = BaseQuantizeConfig(nbits=bits, group_size=GROUP_SIZE)
    return HQQLinear(linear, config, compute_dtype=linear.weight.dtype, device="cpu")


def hqq_bytes(layer: nn.Module) -> int:
    """With scales and zero-points in 16 bits, as it normally stores them."""
    return layer.W_q.nbytes + 2 * (layer.meta["scale"].numel() + layer.meta["zero"].numel())


def nf4(linear: nn.Linear) -> nn.Module:
    from bitsandbytes.nn import Linear4bit, Params4bit

    options = {"compress_statistics": False, "quant_type": "nf4"}
    layer = Linear4bit(linear.in_features, linear.out_features, False, linear.weight.dtype, device="meta", **options)
    layer.weight = Params4bit(linear.weight.data, False, blocksize=GROUP_SIZE, module=layer, **options)
    layer.bias = linear.bias
    return layer.to("cpu").eval()


def nf4_bytes(layer: nn.Module) -> int:
    return layer.weight.nbytes + layer.weight.quant_state.absmax.nbytes


class TorchInt4(nn.Module):
    """torch's own CPU kernel, which computes (code - 8) * scale + offset."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        groups = linear.weight.detach().float().unflatten(1, (-1, GROUP_SIZE))
        low, high = groups.aminmax(dim=-1, keepdim=True)
        scales = (high - low).clamp(min=1e-6) / 15
        codes = ((groups - low) / scales).round().flatten(1).to(torch.int32)
        self.packed = torch._convert_weight_to_int4pack_for_cpu(codes, 1)
        self.grids = torch.cat([scales, low + 8 * scales], -1).transpose(0, 1).to(linear.weight.dtype).contiguous()
        self.bias = linear.bias

    def forward(self, x: Tensor) -> Tensor:
        y = torch._weight_int4pack_mm_for_cpu(x.reshape(-1, x.shape[-1]), self.packed, GROUP_SIZE, self.grids)
        y = y.view(*x.shape[:-1], -1)
        return y if self.bias is None else y + self.bias
