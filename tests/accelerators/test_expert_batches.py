"""Experts that share a batched product while they train, against the same experts one at a time."""

from dataclasses import replace

import pytest
import torch
from checks import relative_error
from tiny import save_tiny
from tuning import gradients, train, within_plan

import snugfit
from snugfit.backends.registry import backend_for
from snugfit.kernels.device import DeviceWeight
from snugfit.kernels.verification import random_weight
from snugfit.spec.blocks import STACKS
from snugfit.spec.scheme import Scheme, compact
from snugfit.weights import expert_groups

SCHEMES = [Scheme(4, channel_scales=True), Scheme(8), Scheme(3), compact(4, 32)]


def stack_of(kernel, weights, dtype, device):
    first = weights[0]
    parts = [kernel.repack(weight.to(device), dtype) for weight in weights]
    parts = {name: torch.stack([each[name] for each in parts]) for name in parts[0]}
    return DeviceWeight(kernel, first.scheme, first.rows, first.cols, dtype, parts, 2**15)


def different_experts(scheme, count=4):
    tall = random_weight(scheme, 32 * count, 128)
    weights = [tall.slab(32 * index, 32 * index + 32) for index in range(count)]
    if tall.channel_scales is None:
        return weights
    return [replace(each, channel_scales=tall.channel_scales.roll(index)) for index, each in enumerate(weights)]


def check_unpacking(kernel, scheme, dtype, device):
    stack = stack_of(kernel, weights := different_experts(scheme), dtype, device)
    assert stack.experts_at_once >= 3
    expected = torch.stack([each.dequantize() for each in weights[1:]])
    assert relative_error(stack.unpack_experts(slice(1, 4), dtype), expected) < 0.01


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_each_kernel_unpacks_several_experts_at_once(kind, scheme):
    backend, device = backend_for(kind), torch.device(kind, 0)
    for kernel in (backend.portable, *backend.fast_kernels(device)):
        if kernel.accepts(scheme, 128, torch.bfloat16):
            check_unpacking(kernel, scheme, torch.bfloat16, device)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_so_does_tritons(as_gpus, scheme):
    device = torch.device("npu:0")
    check_unpacking(*backend_for("npu").fast_kernels(device), scheme, torch.float32, device)


@pytest.mark.parametrize("counts", [[0, 3, 0, 0, 5, 1, 0], [200, 1, 1, 90, 80, 0, 70], [9] * 40, [0, 0, 200]])
def test_batches_cover_every_row_once_and_stay_within_the_tokens(counts):
    runs = [*expert_groups._runs(counts, 8, 200)]
    assert [count for run in runs for count in counts[run] if count] == [*filter(None, counts)]
    assert all(len(counts[run]) <= 8 and len(counts[run]) * max(counts[run]) <= 200 for run in runs)


@pytest.fixture(scope="module")
def mixtures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixtures")
    save_tiny(folder / "dense", "qwen3_moe", num_hidden_layers=2, num_experts=32, moe_intermediate_size=32)
    snugfit.quantize(folder / "dense", folder / "packed", layout="affine", device="cpu")
    return folder


@pytest.mark.parametrize(("base", "dtype"), [("dense", "float32"), ("packed", "float32"), ("packed", "bfloat16")])
def test_gradients_are_those_of_one_expert_at_a_time(kind, mixtures, pairs, tmp_path, monkeypatch, base, dtype):
    options = {"targets": "all-linear,experts", "rank": 4, "device": f"{kind}:0", "dtype": dtype}
    assert within_plan(train(mixtures / base, pairs, tmp_path / "planned", steps=1, **options))
    found = gradients(mixtures / base, pairs, tmp_path / "batched", **options)
    monkeypatch.setattr(expert_groups, "MOST_EXPERTS", 1)
    expected = gradients(mixtures / base, pairs, tmp_path / "looped", **options)
    assert relative_error(found, expected) < (1e-4 if dtype == "float32" else 0.15)


def test_they_take_fewer_launches(simulated, mixtures, pairs, tmp_path, monkeypatch):
    from torch_npu.graphs import take_counts

    launches = []
    for most in (expert_groups.MOST_EXPERTS, 1):
        monkeypatch.setattr(expert_groups, "MOST_EXPERTS", most)
        take_counts()
        train(mixtures / "dense", pairs, tmp_path / str(most), targets="experts", steps=1, batch=6, device="npu:0")
        launches.append(take_counts().launches)
    assert launches[1] - launches[0] > 4 * 2 * len(STACKS) * 16  # four for each of half the experts in two blocks
