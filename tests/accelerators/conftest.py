"""These tests run on each real accelerator that is here, and on simulated NPUs with tests/simulated on PYTHONPATH."""

import gc
import os
from importlib import import_module

import pytest
import torch
from tiny import save_tiny
from torch.utils._pytree import tree_leaves, tree_map_only

import snugfit
from snugfit.backends import copies
from snugfit.backends.cuda_kernels import Triton
from snugfit.backends.registry import backend_for

SIMULATED_CAPACITY = 2**32

if "simulated" in os.environ.get("PYTHONPATH", ""):
    # A simulator that does not build, or a missing Triton, must fail here and not make every test skip.
    import_module("torch_npu")
    if os.environ.get("TRITON_INTERPRET"):
        import_module("triton")


@pytest.fixture(autouse=True)
def no_accelerators():
    """Undoes the fixture of that name which the other tests have."""


@pytest.fixture(params=[pytest.param("cuda", marks=pytest.mark.cuda), pytest.param("npu", marks=pytest.mark.npu)])
def kind(request):
    """A kind of device that is here, with its peaks reset."""
    backend = backend_for(request.param)
    if not backend.count():
        pytest.skip(f"no {request.param} device")
    _reset(backend)
    return request.param


@pytest.fixture
def several(kind):
    if backend_for(kind).count() < 2:
        pytest.skip(f"only one {kind} device")
    return kind


@pytest.fixture
def simulated(monkeypatch):
    """The simulator's controls. What snugfit concludes about the devices meanwhile is forgotten."""
    backend = backend_for("npu")
    if not backend.count() or not hasattr(torch.ops.simulated, "set_capacity"):
        pytest.skip("needs the simulated NPUs")
    monkeypatch.setattr(backend, "_kernel", type(backend._kernel)(backend.is_out_of_memory))
    copies.copies_directly.cache_clear()
    _reset(backend)
    torch.ops.simulated.take_pinned_peak()
    yield torch.ops.simulated
    torch.ops.simulated.break_peer_copies(False)
    copies.copies_directly.cache_clear()
    for index in range(backend.count()):
        torch.ops.simulated.set_capacity(index, SIMULATED_CAPACITY)


def _reset(backend):
    gc.collect()
    for index in range(backend.count()):
        torch.zeros(1, device=f"{backend.kind}:{index}")
        backend.module.reset_peak_memory_stats(index)


@pytest.fixture(scope="session")
def eight_blocks(tmp_path_factory):
    """Packed at 4 bits, with blocks of about 0.4 MiB, so that weights outweigh a plan's allowances."""
    folder = tmp_path_factory.mktemp("eight")
    sizes = {"num_hidden_layers": 8, "hidden_size": 256, "intermediate_size": 768, "head_dim": 64}
    save_tiny(folder / "dense", **sizes, tie_word_embeddings=True)
    return snugfit.quantize(folder / "dense", folder / "packed", device="cpu", dtype="bfloat16", layout="affine").path


@pytest.fixture(scope="session")
def compact_blocks(eight_blocks):
    """The same in the layout that no vendor's kernel reads."""
    dense, packed = eight_blocks.with_name("dense"), eight_blocks.with_name("compact")
    return snugfit.quantize(dense, packed, device="cpu", dtype="bfloat16").path


@pytest.fixture
def as_gpus(simulated, monkeypatch):
    """The simulated devices run a GPU's kernels, in Triton's interpreter, which has no bfloat16."""
    if os.environ.get("TRITON_INTERPRET") != "1":
        pytest.skip("needs TRITON_INTERPRET=1")
    from torch_npu.graphs import host_alias, kernel
    from triton.runtime.interpreter import InterpretedFunction

    backend, gpu, interpret = backend_for("npu"), backend_for("cuda"), InterpretedFunction.run
    triton = Triton(backend.is_out_of_memory)

    def run(function, *arguments, **options):
        interpret(function, *tree_map_only(torch.Tensor, host_alias, arguments), **options)

    def written(function, *arguments, **options):
        return [each for each in tree_leaves(arguments) if isinstance(each, torch.Tensor)]

    monkeypatch.setattr(InterpretedFunction, "run", kernel(run, written))
    monkeypatch.setattr(backend, "fast_kernels", lambda device: [triton])
    monkeypatch.setattr(backend, "fast_layers", gpu.fast_layers)
    monkeypatch.setattr(backend, "abilities", gpu.abilities)
