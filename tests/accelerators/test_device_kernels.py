import pytest
import torch
from checks import relative_error

from snugfit.backends.registry import backend_for
from snugfit.kernels import reference
from snugfit.kernels.verification import random_inputs, random_weight
from snugfit.offload.device_loader import DeviceLoader
from snugfit.spec.scheme import WIDTHS, Scheme

# (rows, cols, group size): whole and short last groups, whole rows, and sizes that fill no tile.
SHAPES = [(48, 256, 64), (21, 96, 32), (40, 576, 128), (33, 160, 0), (17, 100, 64)]


@pytest.mark.parametrize("bits", WIDTHS)
@pytest.mark.parametrize("float_zeros", [False, True])
def test_every_kernel_agrees_with_the_host(kind, bits, float_zeros, recwarn):
    loader, backend = DeviceLoader(torch.device(kind, 0), 4096), backend_for(kind)
    for rows, cols, group in SHAPES:
        stored = random_weight(Scheme(bits, group, float_zeros, channel_scales=not float_zeros), rows, cols)
        bias = random_inputs(1, rows)[0]
        for dtype in (getattr(torch, name) for name in backend.dtypes(loader.device)):
            kernels = [
                k
                for k in (backend.portable, *backend.fast_kernels(loader.device))
                if k.accepts(stored.scheme, cols, dtype)
            ]
            for weight in (loader.copy_of(stored, kernel, dtype) for kernel in kernels):
                for x in (random_inputs(tokens, cols) for tokens in (1, 18, 70)):
                    found = weight.matmul(x.to(loader.device, dtype), bias.to(loader.device, dtype))
                    assert relative_error(found, reference.matmul(x, stored, bias)) < 0.012, weight.kernel.name
    assert not [warning for warning in recwarn if "kernel failed" in str(warning.message)]


def test_ascends_layout_is_the_one_its_packer_gives(simulated):
    import torch_npu

    loader, stored = DeviceLoader(torch.device("npu:0"), 2**20), random_weight(Scheme(4), 32, 128)
    weight = loader.copy_of(stored, backend_for("npu").fast_kernels(loader.device)[0], torch.float16)
    signed = (stored.unpack().codes.int() - 8).T.contiguous().to(loader.device)
    assert torch.equal(weight.parts["codes"].cpu(), torch_npu.npu_convert_weight_to_int4pack(signed).cpu())
