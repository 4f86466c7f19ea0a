"""The probe and its cache. How near the forecast comes is for benchmarks/startup.py to say."""

from dataclasses import replace

import pytest
from transformers import LlamaConfig

import snugfit
from snugfit.loading import speed_probe
from snugfit.planner.forecast import decode_threads, least_chance, tokens_per_second
from snugfit.spec.hardware import Speeds
from snugfit.spec.sizes import GIB, MIB
from snugfit.system import host


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """A config and no weights."""
    LlamaConfig(num_hidden_layers=8, dtype="bfloat16").save_pretrained(folder := tmp_path_factory.mktemp("large"))
    return folder


@pytest.fixture(scope="module")
def streamed(large):
    return snugfit.plan(large, bits=4, context=256, hardware="cpu=1GiB,disk=1TB", page_cache=False)


def test_the_machine_is_probed_once(large, cache, monkeypatch):
    monkeypatch.setattr(speed_probe, "MOST_BYTES", speed_probe.LEAST_BYTES)
    first = snugfit.plan(large, bits=4)
    assert first.to_dict()["speed_measured"]
    monkeypatch.setattr(speed_probe, "_computing", None)
    assert snugfit.plan(large, bits=4).tokens_per_second == first.tokens_per_second
    assert not first.hardware.speeds.disk_measured
    limit = host.resident_bytes() + 640 * MIB
    assert snugfit.plan(large, bits=4, memory=limit, context=256).hardware.speeds.disk_measured
    (path,) = cache.iterdir()
    for damage in ("{", '{"reading": 5}', '{"operation_seconds": -1}', '{"other": 1}'):
        path.write_text(damage)
        assert speed_probe.known_speeds() == Speeds()


def test_no_probe_outgrows_the_plan_or_speaks_for_another_machine(llama, streamed, cache):
    assert not snugfit.plan(llama).speed_measured
    assert not cache.exists()
    assert not streamed.speed_measured


def with_speeds(plan, **rates):
    probed = Speeds(measured=True, disk_measured=True, **rates)
    return replace(plan, hardware=replace(plan.hardware, threads=8, speeds=probed))


def test_the_slowest_of_disk_and_processors_counts(streamed):
    slow, fast = (with_speeds(streamed, disk_bytes_per_second=rate) for rate in (1e8, 1e13))
    assert tokens_per_second(slow) == pytest.approx(1e8 / streamed.streamed_bytes_per_token, rel=0.02)
    assert tokens_per_second(fast) < 25e9 / streamed.anatomy.weight_bytes * 1.2
    assert (decode_threads(slow), decode_threads(fast)) == (1, 8)
    cached = replace(slow, page_cache=True, hardware=replace(slow.hardware, spare_bytes=GIB))
    assert tokens_per_second(slow) < tokens_per_second(cached) < tokens_per_second(fast)
    guessing = [replace(plan, workload=replace(plan.workload, lookup=True)) for plan in (slow, fast)]
    assert least_chance(guessing[0], drafted=False) < least_chance(guessing[1], drafted=False)
