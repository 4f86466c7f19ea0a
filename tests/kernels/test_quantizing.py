"""The compiled routines for quantizing, against torch."""

import pytest
import torch
from checks import relative_error

from snugfit.kernels.cpu import native, quantizing
from snugfit.quant import ranges
from snugfit.spec.scheme import WIDTHS, Scheme

compiled = pytest.mark.skipif(len(native.INSTRUCTION_SETS) < 2, reason="needs the compiled kernel")
avx2 = pytest.mark.skipif("avx2" not in native.INSTRUCTION_SETS, reason="needs AVX2")


@compiled
@pytest.mark.parametrize("bits", WIDTHS)
@pytest.mark.parametrize(("cols", "group_size"), [(192, 64), (100, 64), (7, 32), (200, 0)])
def test_the_clipping_search_picks_what_torch_picks(bits, cols, group_size):
    torch.manual_seed(0)
    weight, importance, scheme = torch.randn(203, cols), torch.randn(cols).exp(), Scheme(bits, group_size)
    weight[0], weight[1], weight[2], weight[3], weight[4] = 0, 0.3, -1e-12, weight[3] * 1e-4, weight[4].abs()
    expected, expected_values = ranges.round_groups(weight, importance, scheme)
    found, values = quantizing.round_groups(weight.clone(), importance, scheme)
    assert torch.equal(values, found.dequantize(scheme.group_cols(cols)))
    # Sums in another order may tip a tie.
    for part in ("codes", "scales", "zeros"):
        assert (getattr(found, part) != getattr(expected, part)).float().mean() < 0.03
    costs = [(each - weight).square() @ importance for each in (values, expected_values)]
    assert torch.allclose(costs[0][2:], costs[1][2:], rtol=0.05, atol=1e-20)
    assert torch.allclose(values[:2], weight[:2], rtol=2e-3)
    assert torch.isclose(costs[0].sum(), costs[1].sum(), rtol=1e-3)


@compiled
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf, 1e30])
def test_a_broken_weight_leaves_a_scale_that_is_not_finite(bits, value):
    weight = torch.randn(9, 128)
    weight[8, 70] = value
    scales = quantizing.round_groups(weight, torch.ones(128), Scheme(bits))[0].scales
    assert (~scales.isfinite()).nonzero().tolist() == [[8, 1]]


@avx2
@pytest.mark.parametrize("dtype", native.DTYPES, ids=str)
@pytest.mark.parametrize(("tokens", "rows", "cols"), [(1, 1, 1), (0, 5, 9), (8, 48, 256), (9, 7, 33), (41, 301, 530)])
def test_products_in_16_bit_integers(dtype, tokens, rows, cols):
    torch.manual_seed(0)
    weight = torch.randn(rows, cols + 3).to(dtype)[:, 2:-1]
    x, gradient = torch.randn(cols, tokens).to(dtype).T, torch.randn(tokens, rows + 5).to(dtype)[:, 5:]
    y, narrow, total = torch.zeros(tokens, rows + 2), torch.empty(tokens, rows, dtype=dtype), torch.ones(tokens, cols)
    for out in (y[:, 1:-1], narrow):
        quantizing.Int16Inputs(x).multiply(weight, out)
    quantizing.Int16Inputs(gradient).add_reversed(weight, total)
    assert not y[:, [0, -1]].any()
    assert torch.equal(narrow, y[:, 1:-1].to(dtype))
    if tokens:
        assert relative_error(y[:, 1:-1], x.float() @ weight.float().T) < 6e-4
        assert relative_error(total - 1, gradient.float() @ weight.float()) < 6e-4


@avx2
def test_the_largest_sums_do_not_overflow_and_nan_spreads():
    x, y = torch.full((3, 512), -3.0), torch.empty(3, 6)
    x[1, 300], x[2] = torch.nan, 0
    quantizing.Int16Inputs(x).multiply(torch.full((6, 512), -2.0), y)
    assert torch.allclose(y, torch.tensor([[3072], [torch.nan], [0]]).expand(3, 6), equal_nan=True)


@avx2
def test_shapes_that_do_not_match_are_refused():
    inputs = quantizing.Int16Inputs(torch.ones(3, 8))
    with pytest.raises(ValueError, match="not the product"):
        inputs.multiply(torch.ones(4, 9), torch.empty(3, 4))
    with pytest.raises(ValueError, match="cannot add"):
        inputs.add_reversed(torch.ones(8, 4), torch.empty(3, 4, dtype=torch.bfloat16))
    with pytest.raises(ValueError, match="strides"):
        inputs.multiply(torch.ones(8, 4).T, torch.empty(3, 4))
