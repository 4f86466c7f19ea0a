from collections import defaultdict

import pytest
import torch
from checks import relative_error

from snugfit import InputError
from snugfit.quant.packed import PackedWeight
from snugfit.quant.solver import Solver
from snugfit.quant.statistics import Statistics, take_sample
from snugfit.spec.anatomy import Param
from snugfit.spec.scheme import WIDTHS
from snugfit.spec.settings import METHODS, Recipe


def solve(weight, method, bits=4, inputs=None, group_size=64):
    """(the weights after quantizing, the solver's estimate of its error)"""
    scheme = Recipe(method, group_size).scheme(bits)
    param = Param("layer.weight", tuple(weight.shape), "float32", "", "linear", scheme=scheme)
    statistics, pieces = None, defaultdict(list)
    if inputs is not None:
        statistics = Statistics(param.cols, param.sketch_rank)
        statistics.add(take_sample(inputs, param.sketch_rank, (lambda x: lambda: x) if method == "best" else None))
    solver = Solver(param, method, torch.device("cpu"))
    for part, piece in solver.solve(lambda start, stop: weight[start:stop].clone(), statistics):
        pieces[part].append(piece)
    parts = {part: torch.cat(found) for part, found in pieces.items()}
    return PackedWeight(scheme, *weight.shape, **parts).dequantize(), solver.error


@pytest.fixture
def layer():
    """(weight, inputs to calibrate on, unseen inputs). Channels are correlated, unequal and off centre."""
    torch.manual_seed(0)
    inputs = torch.randn(2000, 24) @ torch.randn(24, 200) / 5 + torch.randn(2000, 200) * 0.3 + 0.5
    return torch.randn(90, 200) * 0.02, *(inputs * torch.randn(200).exp()).chunk(2)


@pytest.mark.parametrize("method", METHODS)
def test_each_bit_about_halves_the_error(layer, method):
    weight, seen, unseen = layer
    for bits in WIDTHS:
        error = relative_error(unseen @ solve(weight, method, bits, seen)[0].T, unseen @ weight.T)
        assert error < 1.8 / (2**bits - 1)


def test_the_methods_rank_as_documented(layer):
    weight, seen, unseen = layer
    errors = {m: relative_error(unseen @ solve(weight, m, 3, seen)[0].T, unseen @ weight.T) for m in METHODS}
    assert errors["default"] < 0.8 * min(errors["rtn"], errors["hqq"])
    assert errors["best"] < 0.85 * errors["default"]


def test_hqq_lowers_the_absolute_error(layer):
    hqq, rtn = ((solve(layer[0], method)[0] - layer[0]).abs().mean() for method in ("hqq", "rtn"))
    assert hqq < 0.98 * rtn


@pytest.mark.parametrize("method", METHODS)
def test_the_reported_error_is_near_the_real_one(layer, method):
    weight, seen, _ = layer
    found, estimate = solve(weight, method, 4, seen)
    assert 0.5 < estimate / relative_error(seen @ found.T, seen @ weight.T) < 2


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("group_size", [32, 128, 0])
def test_degenerate_groups(layer, method, group_size):
    weight, seen, _ = layer
    weight[0], weight[1], weight[2], weight[3, :64], weight[:, 7], seen[:, 9] = 0, 0.03, 1e-12, -0.05, 0, 0
    found, _ = solve(weight, method, 8, seen, group_size)
    assert not found[0].any()
    assert (found - weight).abs().max() < 0.003
    assert not solve(weight * 0, method, 4, seen * 0, group_size)[0].any()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("value", [torch.nan, torch.inf, 1e30])
def test_a_broken_weight_is_named(layer, method, value):
    weight, seen, _ = layer
    weight[40, 3] = value
    with pytest.raises(InputError, match=r"layer\.weight"):
        solve(weight, method, 4, seen)


@pytest.mark.parametrize("method", ["default", "best"])
def test_a_huge_activation_is_survived(layer, method):
    weight, seen, unseen = layer
    seen[0, 5] = 1e5
    assert relative_error(unseen @ solve(weight, method, 4, seen)[0].T, unseen @ weight.T) < 0.2


@pytest.mark.parametrize("group_size", [96, 0])
def test_feedback_over_several_panels(group_size):
    torch.manual_seed(0)
    weight, inputs = torch.randn(32, 2100), torch.randn(512, 128) @ torch.randn(128, 2100)
    best, default, rtn = (
        relative_error(inputs @ solve(weight, method, 3, inputs, group_size)[0].T, inputs @ weight.T)
        for method in ("best", "default", "rtn")
    )
    assert best < min(default, 0.5 * rtn)
