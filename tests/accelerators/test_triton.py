"""The Triton kernels against their references: on a GPU, or in Triton's interpreter. And that they compile."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from checks import relative_error
from layouts import LAYOUTS

from snugfit.backends.registry import backend_for
from snugfit.kernels import reference
from snugfit.kernels.layers import Layers, NormWeights, Tables
from snugfit.kernels.routing import Routing
from snugfit.kernels.verification import random_inputs, random_weight
from snugfit.kernels.window import NO_RING, Window
from snugfit.offload.device_loader import DeviceLoader
from snugfit.quant.cache_rows import decode_rows, encode_rows
from snugfit.spec.blocks import Activation, Attention, Linear, Norm, Router
from snugfit.spec.scheme import WIDTHS, Scheme, compact

pytest.importorskip("triton")

from snugfit.kernels.triton import products
from snugfit.kernels.triton.layers import TritonLayers

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = torch.device("cpu" if INTERPRETED else "cuda:0")
NARROW = torch.float16 if INTERPRETED else torch.bfloat16  # the interpreter has no bfloat16
TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}
runs = pytest.mark.skipif(not (INTERPRETED or torch.cuda.is_available()), reason="needs a GPU or TRITON_INTERPRET=1")
in_each_dtype = pytest.mark.parametrize("dtype", [torch.float32, NARROW], ids=str)


def placed(stored):
    return DeviceLoader(DEVICE, 2**20).copy_of(stored, backend_for("cpu").portable, torch.float16)


def noise(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(DEVICE, dtype)


def agree(found, expected):
    return found.shape == expected.shape and relative_error(found, expected) < TOLERANCES[found.dtype]


@runs
@in_each_dtype
@pytest.mark.parametrize("bits", WIDTHS)
def test_products_and_unpacking_equal_the_reference(bits, dtype):
    """No block is full in any direction, and the last columns are not rotated."""
    for scheme in (Scheme(bits, 32, bits % 2 == 1, bits != 5), compact(bits)):
        stored, ids = random_weight(scheme, 21, 100), torch.tensor([20, 9, 3], device=DEVICE)[::2]
        for x in (random_inputs(tokens, 100).to(dtype) for tokens in (1, 17)):
            assert agree(products.multiply(x.to(DEVICE), [placed(stored)], [None]), reference.matmul(x, stored, None))
        assert agree(products.unpack(placed(stored), dtype), stored.dequantize())
        assert agree(products.unpack(placed(stored), dtype, ids), stored.dequantize(ids.cpu()))


@runs
@pytest.mark.parametrize("name", [name for name in LAYOUTS if "compact" not in name])
def test_other_formats_codes_are_multiplied_as_they_are(name):
    stored, ids = random_weight(LAYOUTS[name], 21, 288), torch.tensor([20, 3], device=DEVICE)
    for x in (random_inputs(tokens, 288).to(NARROW) for tokens in (1, 5)):
        assert agree(products.multiply(x.to(DEVICE), [placed(stored)], [None]), reference.matmul(x, stored, None))
    assert agree(products.unpack(placed(stored), torch.float32, ids), stored.dequantize(ids.cpu()))


@runs
@pytest.mark.parametrize("name", ["Q4_K", "MXFP4", "act-order"])
@pytest.mark.parametrize("tokens", [1, 4])
def test_so_are_their_experts(name, tokens):
    whole = random_weight(LAYOUTS[name], 3 * 16, 64)
    experts = [whole.slab(16 * e, 16 * e + 16) for e in range(3)]
    experts = [
        each if each.order is None else replace(each, order=each.order.roll(e)) for e, each in enumerate(experts)
    ]
    dense, each = torch.stack([expert.dequantize() for expert in experts]).to(DEVICE), [*map(placed, experts)]
    stack = replace(each[0], parts={name: torch.stack([one.parts[name] for one in each]) for name in each[0].parts})
    ids, x = torch.tensor([[2, token % 2] for token in range(tokens)], device=DEVICE), noise(tokens, 64, dtype=NARROW)
    expected = torch.einsum("pc,prc->pr", x.repeat_interleave(2, 0).float(), dense[ids.flatten()])
    assert agree(products.multiply_experts(x, stack, None, Routing(ids, ids, 3)), expected)


@runs
@pytest.mark.parametrize("scheme", [Scheme(4, 128, channel_scales=True), Scheme(8, 0), compact(4)], ids=str)
def test_several_long_matrices_share_a_launch_and_their_columns_are_split(scheme):
    stored, biases = [random_weight(scheme, rows, 1056) for rows in (17, 8)], [noise(17), noise(8)]
    if scheme.channel_scales:
        stored[1] = replace(stored[1], channel_scales=stored[1].channel_scales.flip(0))
    for x in (random_inputs(tokens, 1056).to(NARROW) for tokens in (2, 3)):
        expected = torch.cat(
            [reference.matmul(x, each, bias.cpu()) for each, bias in zip(stored, biases, strict=True)], 1
        )
        assert agree(products.multiply(x.to(DEVICE), [*map(placed, stored)], biases), expected)


@runs
@pytest.mark.parametrize("scheme", [Scheme(4, 32, channel_scales=True), compact(3), None], ids=str)
@pytest.mark.parametrize(("tokens", "rows_each"), [(1, 1), (1, 2), (40, 1), (3, 2)])
def test_grouped_experts_equal_each_experts_product(scheme, tokens, rows_each):
    whole = random_weight(scheme or Scheme(8), 3 * 32, 64)
    experts = [
        replace(whole.slab(32 * e, 32 * e + 20), channel_scales=whole.channel_scales.roll(e) if scheme else None)
        for e in range(3)
    ]
    dense, each = torch.stack([expert.dequantize() for expert in experts]).to(DEVICE), [*map(placed, experts)]
    stack = replace(each[0], parts={name: torch.stack([one.parts[name] for one in each]) for name in each[0].parts})
    ids = torch.tensor([[2, 0 if token % 5 else 1] for token in range(tokens)], device=DEVICE)
    routing, x, bias = Routing(ids, ids, 3), noise(tokens * rows_each, 64, dtype=NARROW), noise(3, 20, dtype=NARROW)
    expected = torch.einsum("pc,prc->pr", routing.for_each_pair(x).float(), dense[ids.flatten()]) + bias[ids.flatten()]
    assert agree(products.multiply_experts(x, stack if scheme else dense.to(NARROW), bias, routing), expected)


@runs
@in_each_dtype
def test_norms_and_activations_equal_the_reference(dtype):
    x, added, weight, bias = noise(4, 3, 40, dtype=dtype)
    for norm, more in [
        (NormWeights(Norm("", 40, 1e-2), weight[0], None), (added, 0.3)),
        (NormWeights(Norm("", 8, 1e-5, 1.0, True), weight[0, :8], bias[0, :8]), ()),
        (NormWeights(Norm("", 40, 1e-5, 1.0, True), None, None), (added,)),
    ]:
        assert all(map(agree, TritonLayers().normalize(x, norm, *more), Layers().normalize(x, norm, *more)))
    for activation in (Activation("swish"), Activation("swish", 1.6, 0.07), Activation("swish", 1.7, 0, 0.8, 1, True)):
        assert agree(TritonLayers().activate(x, activation, 20), Layers().activate(x, activation, 20))


@runs
@pytest.mark.parametrize(
    "changes", [{}, {"normalized": False}, {"sigmoid": True, "factor": 2.5, "epsilon": 0.1}], ids=str
)
def test_routing_equals_the_reference(changes):
    router, logits, results = Router(Linear("", 12, 0), 3, **changes), noise(5, 12), noise(15, 24)
    correction = noise(12) if router.sigmoid else None
    found, expected = (layers.route(logits, router, correction) for layers in (TritonLayers(), Layers()))
    assert torch.equal(found.ids, expected.ids)
    assert agree(TritonLayers().combine(results, found), Layers().combine(results, expected))
    broken = TritonLayers().route(logits * torch.nan, router, correction)
    assert broken.weights.isnan().all()
    assert 0 <= broken.ids.min() <= broken.ids.max() < 12


@runs
@in_each_dtype
@pytest.mark.parametrize(
    ("changes", "pairs", "width", "narrow"),
    [
        ({}, 16, 200, False),
        ({"rotary": "interleaved", "cap": 0.5, "head_size": 24}, 8, 20, False),
        ({"rotary": None, "sinks": True, "head_size": 64}, 0, 200, True),
    ],
)
def test_attention_equals_the_reference(dtype, changes, pairs, width, narrow):
    """Long and short sequences, and two tokens of one. A window of 20 is in a ring, and the rest is NaN."""
    spec = replace(Attention("", (), None, 6, 2, 32, 0.2), **changes)
    size, (starts, positions) = spec.head_size, torch.tensor([[3, 3, 160], [149, 150, 0]], device=DEVICE)
    window, cache = (
        Window(starts, positions, width, 24 if width == 20 else NO_RING),
        noise(2, 1, 2, 200, size, dtype=dtype),
    )
    cache[..., 152:, :] = torch.nan
    norms = tuple(NormWeights(Norm("", size, 1e-3, 1.0), weight, None) for weight in noise(2, size, dtype=dtype))
    tables, sinks = Tables(*noise(2, 3, pairs, dtype=dtype)) if pairs else None, noise(6) if spec.sinks else None
    found = []
    for layers in (TritonLayers(), Layers()):
        held = tuple(encode_rows(cache) if narrow else cache.clone())
        queries = layers.append(noise(3, 10 * size, dtype=dtype), spec, norms * (width > 20), tables, held, window)
        stored = torch.stack([decode_rows(each, queries) if narrow else each for each in held])
        found.append((queries, stored.nan_to_num(), layers.attend(queries, spec, held, window, sinks)))
    assert all(map(agree, *found)) if not narrow else max(map(relative_error, *found)) < 0.01


@pytest.mark.parametrize("line", ["90", pytest.param("75 80 89 90 --every-width", marks=pytest.mark.full)])
def test_every_kernel_compiles_without_spills(tmp_path, line):
    """In a process of its own, since Triton chooses between compiling and interpreting when it is imported."""
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    script = Path(__file__).parents[1] / "triton_compiler.py"
    output = subprocess.check_output([sys.executable, script, *line.split()], env=environment)
    found = [json.loads(each) for each in output.splitlines()]
    assert len({each["kernel"] for each in found}) == 10 + ("--every-width" in line)
    assert not [each for each in found if each["spilled"] or each["shared"] > 1024 * (64 if each["chip"] == 75 else 99)]
