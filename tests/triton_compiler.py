"""Compiles the Triton kernels for real chips, as they are launched at real shapes, and prints what each takes.

Run it without TRITON_INTERPRET, with the chips as arguments. `--every-width` compiles each product at them all, and
`--imported` for the schemes that hold other formats' codes.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import partial
from unittest import mock

import torch
import triton
from layouts import LAYOUTS
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from snugfit.kernels.device import DeviceWeight
from snugfit.kernels.layers import NormWeights, Tables
from snugfit.kernels.routing import Routing
from snugfit.kernels.triton import launch, products
from snugfit.kernels.triton.layers import TritonLayers
from snugfit.kernels.window import Window
from snugfit.spec.blocks import Activation, Attention, Linear, Norm, Router
from snugfit.spec.scheme import WIDTHS, Scheme, cache_row_bytes, compact


def compiled(chip, kernel, *arguments, grid, warmup, **keywords):
    """In place of a launch, and specialized as that would be."""
    backend = make_backend(target := GPUTarget("cuda", chip, 32))
    bound, special, options = create_function_from_signature(kernel.signature, kernel.params, backend)(
        *arguments, **keywords
    )
    options, *source = kernel._pack_args(backend, keywords, bound, special, options)
    return triton.compile(ASTSource(kernel, *source), target, vars(options))


def resources(binary):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        text = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    used = {name: int(count) for name, count in re.findall(r"(REG|STACK|LOCAL):(\d+)", text)}
    return {"registers": used["REG"], "spilled": used["STACK"] + used["LOCAL"], "shared": binary.metadata.shared}


def blank(scheme, rows, cols, dtype, experts=0):
    layouts = scheme.layouts(rows, cols, experts).items()
    parts = {name: torch.empty(layout.shape, dtype=getattr(torch, layout.dtype)) for name, layout in layouts}
    return DeviceWeight(None, scheme, rows, cols, dtype, parts, 2**24)


def launch_products(scheme, dtype, counts):
    qkv = [blank(scheme, rows, 4096, dtype) for rows in (4096, 1024, 1024)]
    products.multiply(torch.empty(1, 4096, dtype=dtype), qkv, [torch.empty(4096, dtype=dtype)] * 3)
    products.unpack(qkv[0], dtype)
    for tokens in counts:
        products.multiply(torch.empty(tokens, 4096, dtype=dtype), qkv[:1], [None])
    for tokens in (1, 1024):
        routing = Routing(torch.zeros(tokens, 8, dtype=torch.int64), None, 128)
        products.multiply_experts(
            torch.empty(tokens, 2048, dtype=dtype), blank(scheme, 1536, 2048, dtype, 128), None, routing
        )


def launch_others(dtype):
    layers, empty, ids = TritonLayers(), partial(torch.empty, dtype=dtype), torch.zeros(4, 8, dtype=torch.int64)
    products.unpack(blank(Scheme(8), 1024, 4096, dtype), dtype, ids[0])
    products.multiply_experts(empty(4, 2048), empty(128, 1536, 2048), None, Routing(ids, None, 128))
    layers.normalize(empty(1, 4096), NormWeights(Norm("", 4096, 1e-5), empty(4096), None), empty(1, 4096))
    for size in (4096, 5120):
        feeds = tuple(blank(compact(4), 1024, size, dtype) for _ in range(3))
        layers.normalize(empty(1, size), NormWeights(Norm("", size, 1e-5), empty(size), None, feeds), empty(1, size))
    layers.activate(empty(1, 28672), Activation("swish", limit=7.0), 14336)
    layers.combine(empty(8, 2048), layers.route(empty(1, 128), Router(Linear("", 128, 2048), 8), None))
    llama, window = Attention("", (), None, 32, 8, 128, 0.1), Window(ids[0, :1], ids[1, :1], 8192)
    gemma = replace(llama, heads=16, head_size=256, cap=50.0)
    for spec, narrow in ((llama, False), (llama, True), (gemma, False)):
        size = spec.head_size
        held = torch.empty(1, 8, 8192, cache_row_bytes(size), dtype=torch.uint8) if narrow else empty(1, 8, 8192, size)
        norms, tables = (NormWeights(Norm("", size, 1e-6), empty(size), None),) * 2, Tables(*empty(2, 1, size // 2))
        queries = layers.append(empty(1, (spec.heads + 16) * size), spec, norms, tables, (held, held), window)
        layers.attend(queries, spec, (held, held), window, empty(spec.heads))


def main():
    every = "--every-width" in sys.argv
    schemes = [Scheme(4, channel_scales=True)]
    if every:
        schemes = [*(Scheme(bits, channel_scales=True) for bits in WIDTHS), Scheme(4, 64, True), *map(compact, WIDTHS)]
    if "--imported" in sys.argv:
        schemes = [scheme for name, scheme in LAYOUTS.items() if "compact" not in name and not scheme.permuted]
    for chip in map(int, filter(str.isdecimal, sys.argv[1:])):

        def report(kernel, *arguments, chip=chip, **keywords):
            form = {
                name: value for name, value in keywords.items() if name in ("bits", "compact", "foreign", "block_pairs")
            }
            found = resources(compiled(chip, kernel, *arguments, **keywords))
            print(json.dumps({"chip": chip, "kernel": kernel.__name__, **form, **found}), flush=True)

        dtype = torch.bfloat16 if chip >= 80 else torch.float16
        with (
            mock.patch.object(JITFunction, "run", report),
            mock.patch.object(launch, "_capability", lambda _, chip=chip: chip // 10),
        ):
            for scheme in schemes:
                launch_products(scheme, dtype, (8, 32, 128) if every else (24,))
            launch_others(dtype)


if __name__ == "__main__":
    main()
