import platform

import pytest
import torch
from checks import relative_error
from hypothesis import given
from hypothesis import strategies as st

from snugfit.kernels import dispatch, reference
from snugfit.kernels.cpu import native
from snugfit.quant.packed import Grid, PackedWeight, pack
from snugfit.spec.scheme import WIDTHS, Scheme
from snugfit.spec.sizes import ceil_div

schemes = st.builds(
    Scheme, st.sampled_from(WIDTHS), st.sampled_from([0, 32, 64, 96, 128]), st.booleans(), st.booleans()
)


def random_weight(scheme, rows, cols):
    """(grid, packed)"""
    torch.manual_seed(rows * cols)
    shape = rows, ceil_div(cols, scheme.group_cols(cols))
    zeros = torch.rand(shape) * scheme.max_code
    grid = Grid(
        torch.randint(scheme.max_code + 1, (rows, cols), dtype=torch.uint8),
        (torch.rand(shape) + 0.1).half().float(),
        zeros.half().float() if scheme.float_zeros else zeros.round(),
    )
    return grid, pack(grid, scheme, torch.rand(cols) + 0.5 if scheme.channel_scales else None)


@given(schemes, st.integers(1, 70), st.integers(1, 300))
def test_packing_loses_nothing(scheme, rows, cols):
    grid, weight = random_weight(scheme, rows, cols)
    expected = grid.dequantize(scheme) * (weight.channel_scales if scheme.channel_scales else 1)
    assert torch.equal(weight.dequantize(), expected)
    ids = torch.tensor([rows - 1, 0, rows // 2])
    assert torch.equal(weight.dequantize(ids), expected[ids])
    assert torch.equal(native.look_up(native.in_memory(weight, "scalar"), ids), expected[ids])


@pytest.mark.parametrize("bits", WIDTHS)
def test_codes_are_where_the_format_page_says(bits):
    grid, weight = random_weight(Scheme(bits), 32, 64)
    assert weight.codes.nbytes == 32 * 64 * bits // 8
    low = 8 if bits == 8 else 4 if bits >= 4 else 2
    for row, col in [(0, 0), (5, 13), (17, 31), (31, 63), (20, 42)]:
        chunk, quad, byte = weight.codes[row // 16, col // 32].tolist(), col % 32 // 4, row % 16 * 4 + col % 4
        code = 0
        for first, width in [(0, low), (low, bits - low)][: 1 + (bits > low)]:
            code |= (chunk[first + quad * width // 8][byte] >> quad * width % 8 & (1 << width) - 1) << first
        assert code == grid.codes[row, col]


def test_the_kernel_was_built():
    assert native.INSTRUCTION_SETS[-1] == "scalar"
    assert platform.machine() != "x86_64" or "avx2" in native.INSTRUCTION_SETS


@pytest.mark.parametrize("instruction_set", ["avx2", "avx512-vnni", "neon-dotprod"])
@pytest.mark.parametrize("bits", WIDTHS)
def test_vector_kernels_equal_the_scalar_twin(instruction_set, bits):
    if instruction_set not in native.INSTRUCTION_SETS:
        pytest.skip(f"this processor has no {instruction_set}")
    shapes = [(16, 32, 32), (100, 100, 128), (67, 576, 128), (130, 200, 96), (48, 330, 0), (64, 256, 64)]
    for index, (rows, cols, group_size) in enumerate(shapes):
        _, weight = random_weight(Scheme(bits, group_size, index % 2 == 0, index % 3 == 0), rows, cols)
        for tokens in (1, 2, 3, 4, 5, 6, 7, 20):
            x = torch.randn(tokens, cols).to(torch.bfloat16 if tokens % 2 else torch.float32)
            bias = torch.randn(rows) if tokens % 3 else None
            assert torch.equal(*(native.matmul(x, weight, bias, name) for name in (instruction_set, "scalar")))


@pytest.mark.parametrize("instruction_set", native.INSTRUCTION_SETS)
@pytest.mark.parametrize("bits", WIDTHS)
def test_the_largest_products_do_not_saturate(instruction_set, bits):
    scheme = Scheme(bits)
    codes = torch.full((16, 128), scheme.max_code, dtype=torch.uint8)
    weight = pack(Grid(codes, torch.ones(16, 2), torch.zeros(16, 2)), scheme)
    blank = pack(Grid(codes * 0, torch.ones(16, 2), torch.ones(16, 2)), scheme)
    for copies in (1, 4):  # few tokens and many take different paths
        x = torch.tensor([[1.0], [-1.0]]).repeat(copies, 128)
        for each, value in ((weight, scheme.max_code), (blank, -1)):
            found = native.matmul(x, each, None, instruction_set)
            assert found[:, 0].tolist() == pytest.approx([128 * value, -128 * value] * copies)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_results_round_as_torch_does(dtype):
    bias = torch.cat(
        [torch.randn(4000) * 10 ** torch.linspace(-9, 6, 4000), torch.tensor([65519.9, 65520, 2049, 2051])]
    )
    _, weight = random_weight(Scheme(4), len(bias), 32)
    for given_bias in (bias, bias.to(dtype)):
        assert torch.equal(native.matmul(torch.zeros(32, dtype=dtype), weight, given_bias, "scalar"), bias.to(dtype))


@given(schemes, st.integers(8, 70), st.integers(8, 300), st.integers(1, 9))
def test_the_scalar_twin_and_the_torch_path_follow_the_dense_product(scheme, rows, cols, tokens):
    _, weight = random_weight(scheme, rows, cols)
    x, bias = torch.randn(tokens, cols), torch.randn(rows)
    expected = x @ weight.dequantize().T + bias
    assert relative_error(reference.matmul(x, weight, bias), expected) < 1e-5
    assert relative_error(native.matmul(x, weight, bias, "scalar"), expected) < (0.02 if scheme.bits <= 5 else 1e-4)


def test_a_token_does_not_depend_on_the_others_or_on_threads():
    _, weight = random_weight(Scheme(4), 200, 4096)
    x = torch.randn(3, 70, 4096)  # more than one pass
    together, threads = dispatch.matmul(x, weight), torch.get_num_threads()
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            assert torch.equal(dispatch.matmul(x, weight), together)
            assert torch.equal(dispatch.matmul(x[2, 69], weight), together[2, 69])
    finally:
        torch.set_num_threads(threads)


def test_unusual_activations():
    _, weight = random_weight(Scheme(4), 32, 64)
    x = torch.randn(4, 128)[:, ::2]
    x[0], x[1, 3], x[2, 5] = 0, 1e5, torch.nan
    found = dispatch.matmul(x, weight)
    assert not found[0].any()
    assert relative_error(found[1], weight.dequantize() @ x[1]) < 0.01
    assert found[2].isnan().all()
    assert found[3].isfinite().all()
    assert dispatch.matmul(x[:0], weight).shape == (0, 32)
    assert dispatch.matmul(x[3].half(), weight).dtype == torch.float16


def test_wrong_shapes_never_reach_the_kernel():
    _, weight = random_weight(Scheme(4), 32, 64)
    with pytest.raises(ValueError, match="cannot multiply"):
        native.matmul(torch.randn(1, 32), weight, None, "scalar")
    with pytest.raises(ValueError, match="not a contiguous"):
        PackedWeight(Scheme(4), 64, 64, **weight.parts())


@pytest.mark.parametrize("dtype", native.DTYPES)
@pytest.mark.parametrize(("rows", "cols"), [(1, 64), (37, 5), (70, 203), (33, 1100)])
def test_dense_products_follow_torch_and_equal_the_scalar_twin(dtype, rows, cols):
    weight, x, bias = torch.randn(rows, cols).to(dtype), torch.randn(11, cols), torch.randn(rows)
    found = [native.multiply(x, native.dense(weight, name), bias) for name in native.INSTRUCTION_SETS]
    assert all(torch.equal(each, found[-1]) for each in found)
    assert relative_error(found[0], x @ weight.float().T + bias) < 1e-5
    assert torch.equal(native.multiply(x[4], native.dense(weight, native.INSTRUCTION_SETS[0]), bias), found[0][4])
