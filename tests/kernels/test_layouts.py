"""The layouts of format 2: tables of levels, one-byte scales, mins, groups of 16 and rotation."""

import gguf
import numpy as np
import pytest
import torch
from checks import relative_error
from layouts import LAYOUTS

from snugfit import InputError
from snugfit.kernels.cpu import native
from snugfit.kernels.verification import random_inputs, random_weight
from snugfit.quant.packed import Grid, pack
from snugfit.quant.scales import decode_scales, encode_scales, storable
from snugfit.spec.gguf_types import MXFP4
from snugfit.spec.levels import TABLES
from snugfit.spec.scheme import Scheme, compact

each_layout = pytest.mark.parametrize("scheme", LAYOUTS.values(), ids=LAYOUTS)
BYTES = torch.arange(256, dtype=torch.uint8)


@each_layout
def test_every_kernel_equals_the_scalar_twin_and_follows_the_dense_product(scheme):
    for rows, cols in [(16, 16), (50, 100), (35, 330), (40, 768)]:
        weight, pairs = random_weight(scheme, rows, cols), []
        for tokens in (1, 2, 3, 4, 7, 20):
            x = random_inputs(tokens, cols)
            found = [native.matmul(x, weight, None, name) for name in native.INSTRUCTION_SETS]
            assert all(torch.equal(each, found[-1]) for each in found)
            pairs.append((found[0], x @ weight.dequantize().T))
            if (scheme, rows, tokens) != (LAYOUTS["NVFP4"], 16, 1):  # the activations' rounding is 0.016 of those 16
                assert relative_error(*pairs[-1]) < (0.015 if scheme.bits <= 5 else 1e-4)
        assert relative_error(*map(torch.cat, zip(*pairs, strict=True))) < (0.01 if scheme.bits <= 5 else 1e-4)


@each_layout
@pytest.mark.parametrize("cols", [16, 100, 330, 768])
def test_compiled_unpacking_follows_torchs(scheme, cols):
    weight, ids = random_weight(scheme, 50, cols), torch.tensor([49, 0, 17])
    expected = weight.dequantize()
    assert torch.equal(pack(weight.unpack(), scheme, weight.parts().get(scheme.column_part)).dequantize(), expected)
    assert relative_error(weight.dequantize(ids), expected[ids]) < 1e-6
    assert relative_error(weight.slab(16, 40).dequantize(), expected[16:40]) < 1e-6
    assert relative_error(native.dequantize(weight), expected) < 1e-6
    stored = expected if weight.order is None else expected[:, weight.order]
    assert relative_error(native.look_up(native.in_memory(weight, "scalar"), ids), stored[ids]) < 1e-6
    for name in native.INSTRUCTION_SETS[:-1]:
        native.add_reversed(total := torch.zeros(9, cols), x := random_inputs(9, 50), weight, name)
        assert relative_error(total, x @ expected) < (1e-3 if name.startswith("avx") else 1e-2)  # Arm has 8-bit weights


@pytest.mark.parametrize("instruction_set", native.INSTRUCTION_SETS)
@pytest.mark.parametrize("bits", [2, 3, 4])
def test_the_largest_levels_do_not_overflow(instruction_set, bits):
    scheme, ones = Scheme(bits, levels="normal"), torch.ones(16, 2)
    for code in (0, scheme.max_code):
        weight = pack(Grid(torch.full((16, 128), code, dtype=torch.uint8), ones, ones), scheme)
        for pattern in ([1.0] * 4, [-1.0] * 4, [1.0, 1, 0, 0], [0.0, 0, -1, -1], [1.0, 0, 0, 0]):
            for tokens in (1, 8):
                found = native.matmul(torch.tensor(pattern).repeat(tokens, 32), weight, None, instruction_set)
                assert found[-1, 0] == pytest.approx(32 * sum(pattern) * scheme.table[code], rel=0.02)


def test_a_compact_weight_is_what_the_format_page_says():
    weight, row = random_weight(compact(4), 20, 160), 18
    codes, values = weight.unpack().codes[row].tolist(), []
    for col in range(160):
        byte = int(weight.scales[1, col // 64, 2])
        exponent, mantissa = byte >> 4 & 7, byte & 15
        size = (1 + mantissa / 16) * 2 ** (exponent - 3) if exponent else mantissa / 64
        scale = (-size if byte >> 7 else size) * float(weight.block_scales[1, 0, 0, 2])
        values.append(TABLES["normal", 4][codes[col]] * scale)
    mixed = [
        sum((-1) ** (c % 64 & k).bit_count() * values[c // 64 * 64 + k] for k in range(64)) / 8 for c in range(128)
    ]
    assert relative_error(weight.dequantize()[row], torch.tensor(mixed + values[128:]) * weight.channel_scales) < 1e-6


@pytest.mark.parametrize("scale_type", ["int8", "e3m4", "e4m3"])
def test_scales_round_to_the_nearest_byte_and_back(scale_type):
    scheme = Scheme(4, levels="even", scale_type=scale_type)
    values = decode_scales(BYTES, scheme)
    assert torch.equal(decode_scales(encode_scales(values, scheme), scheme), values)
    wanted = torch.randn(5000) * torch.logspace(-3, 3, 5000)
    assert torch.equal((storable(wanted, scheme) - wanted).abs(), (values - wanted[:, None]).abs().amin(1))


def test_e4m3_is_the_type_of_nvfp4s_scales():
    theirs = BYTES.view(torch.float8_e4m3fn).float()
    assert torch.equal(decode_scales(BYTES, LAYOUTS["nvfp4"])[~theirs.isnan()], theirs[~theirs.isnan()])


def test_mxfp4_is_held_exactly():
    kind, sizes = gguf.GGMLQuantizationType.MXFP4, torch.logspace(-4, 0, 8).repeat_interleave(32)
    stored = gguf.quantize((torch.randn(20, 256) * sizes).numpy(), kind)
    blocks = torch.tensor(stored).view(20, 8, 17)
    codes, scales = torch.cat([blocks[..., 1:] & 15, blocks[..., 1:] >> 4], -1), torch.exp2(blocks[..., 0] - 128.0)
    units = scales.amax(1, keepdim=True) / 256
    weight = pack(Grid(codes.flatten(1), scales / units, scales * 0, units[..., None]), MXFP4)
    assert np.array_equal(weight.dequantize().numpy(), gguf.dequantize(stored, kind))


@pytest.mark.parametrize(
    "fields",
    [
        {"levels": "lattice"},
        {"bits": 5, "levels": "normal"},
        {"scale_type": "e3m4"},
        {"levels": "even", "scale_type": "float64"},
        {"levels": "even", "scale_type": "int8", "block_size": 96},
        {"levels": "iq4", "scale_type": "int8", "group_size": 16},
        {"mins": True},
        {"group_size": 16},
    ],
    ids=str,
)
def test_a_layout_that_no_kernel_reads_is_refused(fields):
    with pytest.raises(InputError):
        Scheme(**{"bits": 4} | fields)
