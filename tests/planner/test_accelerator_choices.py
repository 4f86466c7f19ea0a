"""What the plan chooses for accelerators, at published models' shapes."""

import pytest
from transformers import AutoConfig

import snugfit
from snugfit.backends.registry import backend_for
from snugfit.modeling.source import open_source
from snugfit.planner.forecast import host_tokens
from snugfit.quantizing.job import Job
from snugfit.spec.settings import Recipe
from snugfit.spec.sizes import GIB

LLAMA = {"num_key_value_heads": 8, "vocab_size": 128_256}
MODELS = {
    "8B": ("llama", LLAMA | {"intermediate_size": 14_336}),
    "70B": (
        "llama",
        LLAMA | {"hidden_size": 8192, "intermediate_size": 28_672, "num_hidden_layers": 80, "num_attention_heads": 64},
    ),
    "30B-A3B": ("qwen3_moe", {"num_hidden_layers": 48, "head_dim": 128}),
    "V3": ("deepseek_v3", {"num_hidden_layers": 8}),
}


@pytest.fixture
def folder(tmp_path):
    def of(name):
        family, sizes = MODELS[name]
        AutoConfig.for_model(family, dtype="bfloat16", max_position_embeddings=131_072, **sizes).save_pretrained(
            tmp_path
        )
        return tmp_path

    return of


def test_the_host_computes_whole_layers_of_experts_that_a_small_card_cannot_hold(folder):
    plan = snugfit.plan(folder("30B-A3B"), hardware="cuda:0=8GB,cpu=32GB")
    assert (plan.fits, plan.host_computes, plan.captured, plan.streamed_bytes_per_token) == (True, True, True, 0)
    assert all(param.experts or param.role == "embedding" for param in plan.anatomy.params if param.name in plan.hosted)
    assert {(first in plan.hosted, second in plan.hosted) for first, second in plan.anatomy.expert_pairs} == {
        (False, False),
        (True, True),
    }
    stack = next(param for param in plan.anatomy.matrices if param.experts)
    assert 1 < host_tokens(plan, stack) < plan.footprint.chunk * 8 / 128  # so a prompt's chunk goes to the device


def test_an_eight_bit_cache_is_taken_when_it_keeps_the_weights_resident(folder):
    wide, chosen = (
        snugfit.plan(folder("8B"), hardware="cuda:0=24GB", context=131_072, cache_bits=bits) for bits in (None, "auto")
    )
    assert wide.offloaded or not wide.fits
    assert (chosen.fits, chosen.footprint.narrow, chosen.offloaded) == (True, True, frozenset())
    assert chosen.bits >= 7  # attention does not copy the keys for each query head


def test_tensor_parallelism_is_chosen_when_it_is_much_faster_and_its_buffers_are_counted(folder):
    options = {"hardware": "npu:0-7=64GB"}
    chosen, alone = snugfit.plan(folder("70B"), **options), snugfit.plan(folder("70B"), tp=1, pp=1, dp=1, **options)
    assert (chosen.mesh.tp, chosen.bits, alone.mesh.size) == (8, None, 1)
    assert chosen.tokens_per_second > 2 * alone.tokens_per_second
    assert chosen.accelerators[0].memory.runtime >= alone.accelerators[0].memory.runtime + 400e6


@pytest.mark.parametrize(("memory", "limit"), [(None, 21.6e9), ("23GB", 23e9), ("30GB", 21.6e9)])
def test_a_described_device_has_the_headroom_of_a_real_one(llama, memory, limit):
    assert snugfit.plan(llama, hardware="cuda:0=24GB", memory=memory).devices[0].limit_bytes == limit


def test_latent_attention_needs_little_beside_its_cache(folder):
    plan = snugfit.plan(folder("V3"), hardware="npu:0-1=64GB", context=32_768)
    assert plan.fits
    assert all(stage.memory.activations + stage.memory.graphs < 2 * GIB for stage in plan.accelerators)


def test_only_widths_with_a_kernel_are_mixed_and_others_are_forecast_to_be_slow(folder):
    source = open_source(folder("8B"))
    sensitivity = {param.name: 1.0 + index % 7 for index, param in enumerate(source.anatomy.matrices)}
    for kind, widths in (("npu", {4, 8}), ("cuda", {5, 6, 8})):
        job = Job(source, Recipe().on(backend_for(kind).abilities()), None, 6, mixed=True)
        assert {param.scheme.bits for param in job.anatomy(sensitivity).matrices} - {4} == widths - {4}
    six, eight = (snugfit.plan(folder("8B"), hardware="npu:0=32GB", bits=bits) for bits in (6, 8))
    assert six.tokens_per_second < eight.tokens_per_second / 5
    assert "kernels only at 4 and 8 bits" in six.advice[0]
