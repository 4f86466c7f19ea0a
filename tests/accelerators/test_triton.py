"""The Triton kernel without a GPU: its logic in Triton's interpreter, and that it compiles for real chips."""

import os
import subprocess
import sys

import pytest
import torch
from checks import relative_error

from snugfit.backends.registry import backend_for
from snugfit.kernels import reference
from snugfit.kernels.verification import random_inputs, random_weight
from snugfit.offload.device_loader import DeviceLoader
from snugfit.spec.scheme import WIDTHS, Scheme, compact

triton = pytest.importorskip("triton")

# (tokens, rows, cols, group size): blocks that are full, and blocks that are not in each direction.
SHAPES = [(1, 64, 256, 64), (19, 21, 100, 32), (3, 40, 576, 128), (16, 33, 160, 0)]


def on_host(stored):
    return DeviceLoader(torch.device("cpu"), 2**20).copy_of(stored, backend_for("cpu").portable, torch.float16)


@pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="needs TRITON_INTERPRET=1")
@pytest.mark.parametrize("bits", WIDTHS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.float16, 1e-3)])
def test_it_agrees_with_the_portable_path(bits, dtype, tolerance):
    from snugfit.kernels.triton_matmul import matmul

    for index, (tokens, rows, cols, group) in enumerate(SHAPES):
        affine, x = Scheme(bits, group, index == 1, index != 1), random_inputs(tokens, cols).to(dtype)
        for stored in (random_weight(scheme, rows, cols) for scheme in (affine, compact(bits, group))):
            assert relative_error(matmul(x, on_host(stored)), reference.matmul(x, stored, None)) < tolerance


def compile_for_chips():
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from snugfit.kernels.triton_matmul import constants, packed_matmul

    for chip, scheme, x in [
        (90, Scheme(5), "*bf16"),
        (75, Scheme(8, channel_scales=True), "*fp16"),
        (90, compact(4), "*bf16"),
    ]:
        fixed = constants(on_host(random_weight(scheme, 16, 576)))
        grids = ["*fp16", "*u8", "*fp16"] if scheme.affine else ["*u8", "*fp16", "*fp32"]
        kinds = [x, x, "*i32", *grids, "*fp32", "i32", "i32", *["constexpr"] * len(fixed)]
        source = ASTSource(packed_matmul, dict(zip(packed_matmul.arg_names, kinds, strict=True)), fixed)
        print(len(triton.compile(source, GPUTarget("cuda", chip, 32)).asm["cubin"]))


def test_it_compiles_for_hopper_and_turing(tmp_path):
    """In a process of its own, since Triton chooses between compiling and interpreting when it is imported."""
    paths = os.pathsep.join(sys.path)
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path), "PYTHONPATH": paths}
    sizes = subprocess.check_output([sys.executable, __file__], env=environment).split()
    assert [int(size) > 0 for size in sizes] == [True] * 3


if __name__ == "__main__":
    compile_for_chips()
