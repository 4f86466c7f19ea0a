"""Stands in for Ascend's package, with four simulated devices. Put its parent folder on PYTHONPATH to use it.

`torch.ops.simulated` has the controls. docs/accelerators.md says what it can and cannot show.
"""

import hashlib
import os
import re
import subprocess
from itertools import pairwise
from pathlib import Path
from types import ModuleType, SimpleNamespace

import torch
from filelock import FileLock

from torch_npu import collectives, graphs, operators

globals().update({name: each for name, each in vars(operators).items() if name.startswith("npu_")})
__version__ = torch.__version__.partition("+")[0]

INSTALLED = int(os.environ.get("SIMULATED_DEVICES", 4))


def _library():
    here, root = Path(__file__).parent, Path(torch.__file__).parent
    inputs = (
        b"".join(path.read_bytes() for path in sorted([here / "device.cpp", *here.glob("*.h")]))
        + torch.__version__.encode()
    )
    path = here.parents[2] / "build" / f"simulated-{hashlib.sha256(inputs).hexdigest()[:12]}.so"
    path.parent.mkdir(exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            compiler = [os.environ.get("CXX", "c++"), "-std=c++20", "-shared", "-fPIC", f"-I{root}/include"]
            libraries = [f"-L{root}/lib", f"-Wl,-rpath,{root}/lib", "-lc10", "-ltorch_cpu"]
            subprocess.run([*compiler, here / "device.cpp", "-o", path.with_suffix(".new"), *libraries], check=True)
            path.with_suffix(".new").replace(path)
    return path


def _visible():
    """Read once, as the real runtime does."""
    if (value := os.environ.get("ASCEND_RT_VISIBLE_DEVICES")) is None:
        return INSTALLED
    ids = [int(digits) for digits in re.findall(r"\d+", re.match(r"[\d,]*", value)[0])]
    return 0 if any(a >= b for a, b in pairwise(ids)) else sum(index < INSTALLED for index in ids)


def _set_fraction(fraction, device):
    torch.ops.simulated.set_allowed(
        device, round(fraction * torch.accelerator.get_memory_info(device)[1]) if fraction < 1 else 2**62
    )


def _device_module(count):
    module, accelerator = ModuleType("torch.npu"), torch.accelerator
    shared = "synchronize current_stream empty_cache memory_allocated memory_reserved max_memory_allocated"
    vars(module).update(
        {
            name: getattr(accelerator, name)
            for name in [*shared.split(), "max_memory_reserved", "reset_peak_memory_stats"]
        },
        NPUGraph=graphs.NPUGraph,
        graph_pool_handle=graphs.graph_pool_handle,
        set_per_process_memory_fraction=_set_fraction,
        Stream=torch.Stream,
        Event=torch.Event,
        stream=lambda stream: stream,  # a stream is its own context manager
        device_count=lambda: count,
        is_available=lambda: count > 0,
        is_initialized=lambda: True,
        is_bf16_supported=lambda: True,
        current_device=accelerator.current_device_index,
        set_device=accelerator.set_device_index,
        mem_get_info=accelerator.get_memory_info,
        get_device_name=lambda device=None: "Simulated 910B",
        get_device_properties=lambda device: SimpleNamespace(total_memory=accelerator.get_memory_info(device)[1]),
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        # The CPU's generator serves every device.
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: torch.set_rng_state(state),
        manual_seed_all=lambda seed: None,
        _is_in_bad_fork=lambda: False,
    )
    return module


@graphs.kernel
def _product(left, right):
    """Through float32, since many CPUs emulate 16 bits a hundred times slower."""
    if (left.device, left.dtype) != (right.device, right.dtype):
        raise RuntimeError(
            f"Expected all tensors to be on the same device and of one dtype: {left.device}, {right.device}"
        )
    return (left.cpu().float() @ right.cpu().float()).to(left.dtype).to(left.device)


def npu_fusion_attention(*args, **kwargs):
    raise NotImplementedError("transformers imports this name, and calls it only for flash attention")


torch.ops.load_library(_library())
torch.ops.simulated.set_devices(_visible())
torch.utils.rename_privateuse1_backend("npu")
torch.utils.generate_methods_for_privateuse1_backend()
npu = _device_module(_visible())
_C = SimpleNamespace(_npu_getDeviceCount=npu.device_count)
torch._register_device_module("npu", npu)
collectives.register()
_library_of_products = torch.library.Library("aten", "IMPL")
for _name in ("mm", "bmm"):
    _library_of_products.impl(_name, _product, "PrivateUse1")
