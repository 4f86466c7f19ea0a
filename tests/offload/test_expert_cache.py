"""Experts that the kernel reads from disk, and keeps."""

import os
from dataclasses import replace

import pytest
import torch
from checks import engine_logits, generated_logits, load_with
from tiny import save_tiny, token_ids

import snugfit
from snugfit.weights.install import matrices_of

EXPERTS, TOP_K, LAYERS = 16, 4, 4
FIRST = "model.layers.0.mlp.experts"


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    root = tmp_path_factory.mktemp("mixture")
    save_tiny(root / "original", "qwen3_moe", num_experts=EXPERTS, num_experts_per_tok=TOP_K)
    return snugfit.quantize(root / "original", root / "stored", bits=4, device="cpu").path


def on_disk(folder, kept, staging, **options):
    """With no `staging` slots, experts are read through the page cache."""
    stacks = [param.name for param in snugfit.plan(folder).anatomy.matrices if param.experts]
    changes = {"streamed": frozenset(stacks), "kept_experts": dict.fromkeys(stacks, kept), "expert_slots": staging}
    return load_with(folder, changes=changes | {"slots": 1}, page_cache=not staging, **options)


def counts(model):
    return next(matrix.cached.cache for matrix in matrices_of(model) if matrix.cached).counts()


def misses(model, *choices):
    """Of one pass through the first layer's experts, with a token for each choice."""
    before, ids = counts(model)["misses"], torch.tensor(choices)
    with torch.no_grad():
        model.get_submodule(FIRST)(torch.ones(len(ids), 64), ids, torch.ones(ids.shape))
    return counts(model)["misses"] - before


@pytest.mark.sample(2)
@pytest.mark.parametrize(("kept", "staging"), [(0, 1), (3, 1), (3, 8), (12, 2), (0, 0), (5, 0)])
def test_the_answer_is_the_resident_runs(mixture, kept, staging):
    resident, model = load_with(mixture), on_disk(mixture, kept, staging)
    for run in (engine_logits, generated_logits):
        assert torch.equal(run(model), run(resident))
    assert counts(model)["misses"]
    assert bool(counts(model)["hits"]) == bool(kept)


def test_a_token_reads_its_experts_and_one_guess_at_most(mixture):
    model = on_disk(mixture, 0, 4)
    before = counts(model)
    model.generate(token_ids(length=1), max_new_tokens=1)
    stacks = sum(param.nbytes for param in model.snugfit_plan.anatomy.matrices if param.experts)
    assert counts(model)["misses"] - before["misses"] == LAYERS * TOP_K
    assert TOP_K <= (counts(model)["read_bytes"] - before["read_bytes"]) * EXPERTS / stacks <= TOP_K + 1


@pytest.mark.parametrize("staging", [0, 2])
def test_the_busiest_experts_stay_through_a_long_prompt_and_give_way_in_time(mixture, staging):
    model = on_disk(mixture, 2, staging)
    for busy in ([3, 9], [9, 12]):
        for _ in range(60):
            misses(model, busy)
        assert misses(model, *[[n % EXPERTS, (n + 1) % EXPERTS] for n in range(200)]) == EXPERTS - 2
        assert misses(model, busy) == 0


@pytest.mark.parametrize("staging", [0, 2])
def test_a_failed_read_is_named_and_leaves_nothing_wrong_behind(mixture, own, staging):
    model, expected = on_disk(folder := own(mixture), 8, staging), generated_logits(load_with(mixture))
    whole = (path := sorted(folder.glob("weights-*"))[1]).read_bytes()
    os.truncate(path, 4096)
    with pytest.raises(snugfit.InputError, match="cut short"):
        generated_logits(model)
    path.write_bytes(whole)
    assert torch.equal(generated_logits(model), expected)


def test_the_forecast_counts_the_hits(mixture):
    plan = on_disk(mixture, EXPERTS // 2, 2).snugfit_plan
    assert plan.streamed_bytes_per_token == pytest.approx(
        replace(plan, kept_experts={}).streamed_bytes_per_token / 4, 0.01
    )
