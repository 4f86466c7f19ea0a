"""Plans for training, and the real peak beside them."""

import json
import subprocess
from functools import cache

import pytest
from checks import command
from tiny import save_tiny, tiny_config
from tuning import write_pairs

import snugfit
from snugfit.spec.sizes import GIB, MIB

SIZES = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 32}


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    """For a model of 0.7 billion parameters."""
    folder = tmp_path_factory.mktemp("config")
    sizes = SIZES | {"num_hidden_layers": 8, "head_dim": 64, "vocab_size": 32000, "max_position_embeddings": 4096}
    tiny_config("llama", dtype="bfloat16", **sizes).save_pretrained(folder)
    return cache(lambda hardware, **options: snugfit.plan(folder, hardware=hardware, **{"context": 512} | options))


def test_state_leaves_a_device_only_as_the_limit_asks(plan):
    plans = [plan(f"npu:0={limit}GiB", task="full", micro_batch=1) for limit in (16, 7, 3, 1)]
    assert [[*each.offloaded_state] for each in plans] == [
        [],
        ["optimizer"],
        ["optimizer", "gradients"],
        ["optimizer", "gradients", "weights"],
    ]
    assert all(each.fits for each in plans)
    assert [each.host_bytes for each in plans] == sorted({each.host_bytes for each in plans})
    small_host = plan("npu:0=3GiB,cpu=6GiB", task="full")
    assert (small_host.fits, small_host.offloaded_state["optimizer"][-1]) == (True, "disk")
    refused = plan("npu:0=3GiB", task="full", offload="none")
    assert (refused.fits, "--offload auto would fit." in refused.advice) == (False, True)
    assert "disk limit" in plan("npu:0=3GiB,cpu=6GiB,disk=0", task="full").problem


def test_room_buys_bits_first_and_then_speed(plan):
    roomy, tight, tighter = (plan(f"npu:0={limit}MiB", task="lora") for limit in (16384, 1100, 400))
    assert (roomy.bits, roomy.training.recomputed, roomy.training.micro_batch > 1) == (None, frozenset(), True)
    assert (tight.bits > 4, bool(tight.training.recomputed), tight.offloaded_state) == (True, True, {})
    assert (tighter.fits, tighter.bits, "weights" in tighter.offloaded_state) == (True, 4, True)
    assert roomy.tokens_per_second > tight.tokens_per_second > tighter.tokens_per_second


def test_the_split_counts_the_state(plan):
    made = plan("npu:0=8GiB,npu:1=8GiB", task="full", recompute=True, tp=1, pp=1, dp=1)
    first, second = (stage.peak_bytes for stage in made.accelerators)
    assert (made.fits, made.offloaded_state, abs(first - second) < GIB) == (True, {}, True)


@pytest.mark.parametrize("task", ["lora", "full"])
def test_the_real_peak_is_within_the_plan_and_the_limit(tmp_path, task):
    """Whole logits would take 0.5 GiB, and attention with dropout builds its score matrices."""
    sizes = {"vocab_size": 150_000, "head_dim": 32, "max_position_embeddings": 2048, "attention_dropout": 0.1}
    save_tiny(tmp_path / "model", **sizes)
    data = write_pairs(tmp_path / "long.jsonl", [("a", "long answer " * count) for count in (70, 3)])
    options = "--task", task, "--steps", 2, "--batch", 2, "--memory", "800MiB", "--json"
    done = subprocess.run(
        command("train", tmp_path / "model", "--data", data, "-o", tmp_path / "out", *options), capture_output=True
    )
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert result["measured_peak_bytes"]["cpu"] <= result["plan"]["devices"][0]["peak_bytes"] <= 800 * MIB
