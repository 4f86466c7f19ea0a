from collections import defaultdict

import pytest
import torch
from checks import relative_error

from snugfit import InputError
from snugfit.kernels.cpu.quantizing import round_stage
from snugfit.quant import gptq, hessian
from snugfit.quant.packed import PackedWeight
from snugfit.quant.solver import Shortfall, Solver
from snugfit.quant.statistics import Statistics, take_sample
from snugfit.spec.anatomy import Param
from snugfit.spec.scheme import WIDTHS, Scheme
from snugfit.spec.settings import METHODS, Recipe


def solve(weight, method, bits=4, inputs=None, group_size=64, layout="auto", wanted=None):
    """(the weights after quantizing, the solver's estimate of its error)"""
    scheme = Recipe(method, group_size, layout).scheme(bits)
    param = Param("layer.weight", tuple(weight.shape), "float32", "", "linear", scheme=scheme)
    statistics, pieces = None, defaultdict(list)
    if inputs is not None:
        statistics = Statistics(param.cols, param.sketch_rank)
        statistics.add(take_sample(inputs, param.sketch_rank, (lambda x: lambda: x) if method == "best" else None))
    solver = Solver(param, method, torch.device("cpu"), round_stage=round_stage)
    shortfall = None
    if wanted is not None:
        misses, signs = wanted - inputs @ weight.T, torch.arange(len(inputs))[:, None] % 2 * 2 - 1
        whole = misses.T @ inputs
        shortfall = Shortfall(lambda start, stop: whole[start:stop], whole, (misses * signs).T @ inputs)
    for part, piece in solver.solve(lambda start, stop: weight[start:stop].clone(), statistics, shortfall):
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
    # More directions than the default method keeps.
    inputs = torch.randn(4000, 200) * torch.logspace(0, -2, 200) @ torch.randn(200, 200)
    weight, (seen, unseen) = layer[0], (inputs * torch.randn(200).exp()).chunk(2)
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
def test_feedback_over_several_panels(group_size, monkeypatch):
    monkeypatch.setattr(hessian, "GPTQ_PANEL_COLS", 600)
    torch.manual_seed(0)
    weight, inputs = torch.randn(32, 1100), torch.randn(2048, 256) @ torch.randn(256, 1100)
    best, default, rtn = (
        relative_error(inputs @ solve(weight, method, 3, inputs, group_size)[0].T, inputs @ weight.T)
        for method in ("best", "default", "rtn")
    )
    assert best < min(default, 0.5 * rtn)


@pytest.mark.parametrize("panel_cols", [0, 128, 1000])
def test_panels_stand_for_the_whole_hessian(panel_cols):
    """Their cost is the dense Hessian's, and they divide by it."""
    torch.manual_seed(0)
    weight, directions, spread, scheme = torch.randn(20, 300), torch.randn(6, 300), torch.rand(300) + 0.5, Scheme(3)
    whole = directions.T @ directions + spread.diag()
    panels = gptq.factor(whole.diagonal(), directions, lambda columns: spread[columns].diag(), panel_cols, scheme)
    grid, cost = gptq.round_gptq(weight, panels, scheme, round_stage)
    errors = grid.dequantize(scheme) - weight
    assert cost == pytest.approx(float((errors @ whole * errors).sum()), rel=1e-3)
    assert cost < 1.2 * float(errors.square().sum(0) @ spread)  # the directions' share has been cancelled
    gptq.divide(panels, divided := weight.clone())
    assert relative_error(divided @ whole, weight) < 1e-3


@pytest.mark.parametrize("bits", [2, 3, 4])
def test_the_compact_layout_loses_less_in_fewer_bytes(layer, bits):
    weight, seen, unseen = layer
    compact, affine = (
        relative_error(unseen @ solve(weight, "default", bits, seen, layout=layout)[0].T, unseen @ weight.T)
        for layout in ("compact", "affine")
    )
    assert compact < 0.95 * affine
    sizes = [
        sum(part.nbytes for part in Recipe(layout=each).scheme(bits).layouts(512, 512).values())
        for each in ("compact", "affine")
    ]
    assert sizes[0] < 0.96 * sizes[1]


def test_a_shortfall_moves_the_outputs_towards_what_is_wanted(layer):
    weight, seen, unseen = layer
    other = weight + torch.randn_like(weight) * 0.01
    plain, corrected = (solve(weight, "best", 6, seen, wanted=wanted)[0] for wanted in (None, seen @ other.T))
    assert 0.2 < (unseen @ (corrected - other).T).norm() / (unseen @ (plain - other).T).norm() < 0.45


def test_a_shortfall_that_is_all_chance_does_no_harm(layer):
    weight, seen, unseen = layer
    noisy = seen @ weight.T + torch.randn(len(seen), len(weight)) * (seen @ weight.T).std() / 2
    plain, corrected = (solve(weight, "best", 4, seen, wanted=wanted)[0] - weight for wanted in (None, noisy))
    assert (unseen @ corrected.T).norm() < 1.15 * (unseen @ plain.T).norm()


def test_the_first_token_of_a_window_is_kept_more_exactly():
    torch.manual_seed(0)
    weight, inputs = torch.randn(64, 512), torch.randn(8, 256, 512)
    inputs[:, 0] = sink = torch.randn(512)
    flat, windowed = (solve(weight, "default", 4, x)[0] - weight for x in (inputs.flatten(0, 1), inputs))
    assert (windowed @ sink).norm() < 0.5 * (flat @ sink).norm()
    assert windowed.norm() < 1.05 * flat.norm()


def test_massive_activations_do_not_hide_the_other_channels(layer):
    weight, seen, unseen = layer
    plain = relative_error(unseen @ solve(weight, "default", 4, seen)[0].T, unseen @ weight.T)
    seen[0, 5] = 3e3
    assert relative_error(unseen @ solve(weight, "default", 4, seen)[0].T, unseen @ weight.T) < 1.4 * plain


@pytest.mark.parametrize("tokens", [0, 3])
def test_an_expert_with_few_tokens_borrows_the_others_statistics(layer, tokens):
    weight, seen, unseen = layer
    param, errors = Param("stack", (90, 200), "float32", "", "linear", scheme=Recipe().scheme(3)), []
    (pool := Statistics(200, 32)).add(take_sample(seen, 32))
    for prior in (None, pool.moments()):
        (own := Statistics(200, 8)).add(take_sample(seen[:tokens], 8))
        own.pool = prior
        parts = dict(Solver(param, "default", torch.device("cpu")).solve(lambda start, stop: weight[start:stop], own))
        errors.append((unseen @ (PackedWeight(param.scheme, 90, 200, **parts).dequantize() - weight).T).norm())
    assert errors[1] < 0.7 * errors[0]


@pytest.mark.parametrize("method", ["default", "best"])
@pytest.mark.parametrize(("size", "loud"), [(1e-21, 0), (1e-19, 3), (1e-12, 0), (1e-12, 3), (0, 3), (1e15, 0)])
def test_inputs_of_extreme_sizes(layer, method, size, loud):
    weight, seen, unseen = layer
    seen[:, loud:] *= size
    unseen[:, loud:] *= size
    found = solve(weight, method, 4, seen)[0]
    assert (unseen.double() @ (found - weight).T.double()).norm() < 0.15 * (unseen.double() @ weight.T.double()).norm()
