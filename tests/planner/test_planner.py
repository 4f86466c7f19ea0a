import re
from dataclasses import replace
from itertools import pairwise, product

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import LlamaConfig, MistralConfig, MixtralConfig

import snugfit
from snugfit.modeling.source import open_source
from snugfit.planner import bit_allocation
from snugfit.planner.plan import make_plan
from snugfit.planner.request import Request
from snugfit.planner.search import search
from snugfit.spec.hardware import Hardware
from snugfit.spec.plan import expert_slot_bytes
from snugfit.spec.settings import Recipe, Workload
from snugfit.spec.sizes import GIB, MIB, parse_size


def source_of(config, folder):
    config.dtype = "bfloat16"
    config.save_pretrained(folder)
    return open_source(folder)


@pytest.fixture(scope="module")
def seven_billion(tmp_path_factory):
    """A config and no weights."""
    return source_of(LlamaConfig(num_key_value_heads=8, max_position_embeddings=2**17), tmp_path_factory.mktemp("7b"))


def ask(source, limit, context=2048, batch=1, disk=None, **options):
    hardware = Hardware(limit, 300 * MIB, 8, disk)
    return Request(source.anatomy, source.measure, hardware, Workload(context, batch), **options)


def test_what_fits_is_left_alone(seven_billion):
    plan = search(ask(seven_billion, 16 * GIB))
    assert (plan.fits, plan.bits, plan.streamed, plan.quantize_peak_bytes) == (True, None, frozenset(), 0)
    assert plan.memory.weights == pytest.approx(2 * 5_933_109_248, abs=4096)


def test_more_memory_buys_more_bits_and_never_fewer_than_four(seven_billion):
    plans = [search(ask(seven_billion, limit * GIB // 2)) for limit in range(3, 17)]
    bits = [plan.bits for plan in plans]
    assert bits == sorted(bits)
    assert (bits[0], bits[-1]) == (4, 8)
    assert all(plan.bits == 4 for plan in plans if plan.streamed)


@pytest.mark.full
@given(st.integers(200 * MIB, 14 * GIB), st.sampled_from(["auto", "none", 2, 3, 4, 8]))
def test_a_plan_fits_exactly_when_its_peak_does(seven_billion, limit, bits):
    plan = search(ask(seven_billion, limit, bits=bits))
    assert plan.fits == (plan.peak_bytes <= limit)
    assert plan.fits or limit < 2 * GIB
    if not plan.mixed:
        assert plan.memory.weights + plan.disk_bytes == plan.anatomy.weight_bytes + plan.anatomy.buffer_bytes


def test_the_cache_goes_to_eight_bits_only_when_that_matters(seven_billion):
    whole = search(ask(seven_billion, 64 * GIB, context=16384, bits=4))
    roomy, near, far = (
        search(ask(seven_billion, whole.peak_bytes - less * MIB, 16384, bits=4)) for less in (0, 500, 3000)
    )
    assert (roomy.footprint.narrow, near.footprint.narrow, far.footprint.narrow) == (False, True, False)
    assert not near.streamed
    assert near.memory.cache == whole.memory.cache * 144 // 256
    assert search(ask(seven_billion, near.limit_bytes, 16384, cache_bits="none")).streamed
    assert search(ask(seven_billion, 3 * GIB, 16384)).footprint.narrow  # or it would not fit at all


def test_a_sliding_cache_is_left_as_it_is(tmp_path):
    plan = search(ask(source_of(MistralConfig(num_hidden_layers=8), tmp_path), GIB + 512 * MIB, context=8192))
    assert (plan.fits, bool(plan.streamed), plan.footprint.narrow) == (True, True, False)


def test_the_page_cache_is_bypassed_when_it_cannot_hold_what_streams(seven_billion):
    request = ask(seven_billion, 2 * GIB)
    roomy = replace(request, hardware=replace(request.hardware, spare_bytes=8 * GIB))
    plans = map(search, (request, roomy, replace(roomy, page_cache=False), replace(request, page_cache=True)))
    assert [(plan.page_cache, plan.kept_grids) for plan in plans] == [
        (False, True),
        (True, False),
        (False, True),
        (True, False),
    ]


def test_every_stack_keeps_a_share_of_its_experts(tmp_path):
    plan = search(ask(source_of(MixtralConfig(num_hidden_layers=4), tmp_path), 2 * GIB))
    stacks = [param for param in plan.anatomy.matrices if param.experts]
    assert max(counts := [plan.kept_experts[param.name] for param in stacks]) - min(counts) <= 1
    assert 0 <= plan.limit_bytes - plan.memory.total < expert_slot_bytes(plan.cached_pairs[0])


def test_offload_uses_the_memory_it_has(seven_billion):
    need = search(ask(seven_billion, 64 * GIB, bits=4)).peak_bytes
    plans = [search(ask(seven_billion, int(need * share), bits=4)) for share in (0.25, 0.5, 0.9, 1.1)]
    assert all(a.streamed_bytes_per_token > b.streamed_bytes_per_token for a, b in pairwise(plans))
    assert plans[-1].streamed_bytes_per_token == 0
    assert all(plan.limit_bytes - plan.memory.total < 8 * MIB for plan in plans[:-1])


@pytest.mark.parametrize(("context", "batch"), [(64, 1), (700, 3), (100_000, 2)])
def test_the_cache_is_counted_exactly(seven_billion, context, batch):
    assert search(ask(seven_billion, 64 * GIB, context, batch)).memory.cache == 32 * 2 * 8 * 128 * 2 * context * batch


def test_tied_weights_count_once(tmp_path):
    sizes = {"num_hidden_layers": 2, "hidden_size": 256, "intermediate_size": 256}
    tied, untied = (
        source_of(LlamaConfig(**sizes, tie_word_embeddings=tie), tmp_path / str(tie)) for tie in (True, False)
    )
    assert untied.anatomy.weight_bytes - tied.anatomy.weight_bytes == 2 * 32000 * 256


def test_experts_leave_memory_first(tmp_path):
    plan = search(ask(source_of(MixtralConfig(), tmp_path), 8 * GIB))
    streamed = [param for param in plan.anatomy.matrices if param.name in plan.streamed]
    assert plan.fits
    assert all(param.experts or param.role == "embedding" for param in streamed)
    away = plan.disk_bytes / sum(param.nbytes for param in streamed)  # and the busiest experts are the ones kept
    assert plan.streamed_bytes_per_token == pytest.approx(plan.disk_bytes * 2 / 8 * away, rel=0.03)


@pytest.mark.parametrize("changes", [{"limit": 900 * MIB, "context": 8192}, {"limit": 3300 * MIB, "disk": 0}])
def test_every_remedy_offered_would_fit(seven_billion, changes):
    plan = make_plan(ask(seven_billion, **changes))
    assert "over the" in plan.problem
    options = re.findall(r"--(memory|context|bits) (\w+) would fit", " ".join(plan.advice))
    assert len(options) >= 2
    for option, value in options:
        change = {"limit": parse_size(value)} if option == "memory" else {option: int(value)}
        assert search(ask(seven_billion, **changes | change)).fits


def test_a_plan_for_another_machine(seven_billion):
    plan = snugfit.plan(seven_billion.name, hardware="cpu=512GiB,disk=0", context=2**17)
    assert (plan.fits, plan.bits, plan.limit_bytes) == (True, None, 512 * GIB)


@given(st.lists(st.floats(0.01, 100), min_size=3, max_size=3), st.integers(0, 12))
def test_allocation_is_optimal_for_matrices_of_one_size(seven_billion, levels, extra_bits):
    params = tuple(param for param in seven_billion.anatomy.params if "q_proj" in param.name)[:3]
    anatomy, recipe, choices = replace(seven_billion.anatomy, params=params), Recipe(), (2, 3, 4, 5, 6)
    size = bit_allocation.smallest_size(anatomy, 2, recipe) + extra_bits * params[0].count // 8
    found = bit_allocation.allocate(
        anatomy, {p.name: level for p, level in zip(params, levels, strict=True)}, size, choices, recipe
    )

    def loss(chosen):
        return sum(
            level * bit_allocation.noise(recipe.scheme(bits)) for level, bits in zip(levels, chosen, strict=True)
        )

    assert found.weight_bytes <= size
    least = min(loss(chosen) for chosen in product(choices, repeat=3) if sum(chosen) <= 6 + extra_bits)
    assert loss([param.scheme.bits for param in found.params]) == pytest.approx(least)
