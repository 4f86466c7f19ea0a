"""The compiled routines for quantizing, against torch."""

import pytest
import torch
from checks import relative_error
from layouts import LAYOUTS

from snugfit.kernels.cpu import native, quantizing
from snugfit.quant import stage
from snugfit.quant.gptq import round_gptq
from snugfit.quant.hessian import low_rank_panels
from snugfit.quant.statistics import Moments
from snugfit.spec.scheme import WIDTHS, Scheme

compiled = pytest.mark.skipif(len(native.INSTRUCTION_SETS) < 2, reason="needs the compiled kernel")
avx2 = pytest.mark.skipif("avx2" not in native.INSTRUCTION_SETS, reason="needs AVX2")


SOLVED = LAYOUTS | {f"affine-{bits}": Scheme(bits) for bits in WIDTHS}
SOLVED |= {"signed": Scheme(4, 32, symmetry="signed"), "strict": Scheme(8, 0, symmetry="strict", short_scales=True)}


def rounded(weight, scheme, round_stage):
    torch.manual_seed(1)
    moments = Moments(torch.randn(cols := weight.shape[1]).exp(), torch.randn(5, cols))
    return round_gptq(weight, low_rank_panels(moments, scheme), scheme, round_stage)


@compiled
@pytest.mark.parametrize("scheme", SOLVED.values(), ids=SOLVED)
@pytest.mark.parametrize("cols", [7, 300])
def test_a_stage_rounds_as_torch_does(scheme, cols):
    torch.manual_seed(0)
    weight = torch.randn(75, cols)
    weight[0], weight[1], weight[2], weight[3], weight[4] = 0, 0.3, -1e-12, weight[3] * 1e-3, weight[4].abs()
    (expected, expected_cost), (found, cost) = (
        rounded(weight, scheme, each.round_stage) for each in (stage, quantizing)
    )
    # Sums in another order may tip a tie, after which the rest of that row differs.
    assert (found.dequantize(scheme) != expected.dequantize(scheme)).any(1).float().mean() < 0.2
    assert cost == pytest.approx(expected_cost, rel=0.05)
    assert not found.dequantize(scheme)[0].any()


@compiled
@pytest.mark.parametrize("name", ["affine-4", "affine-8", "compact-4", "Q4_K"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf, 1e30])
def test_a_broken_weight_leaves_a_scale_that_is_not_finite(name, value):
    weight = torch.randn(9, 128)
    weight[8, 70] = value
    grid = rounded(weight, SOLVED[name], quantizing.round_stage)[0]
    scales = grid.scales if grid.block_scales is None else torch.cat([grid.scales, grid.block_scales.flatten(1)], 1)
    assert scales.isfinite().all(1).tolist() == [True] * 8 + [False]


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
