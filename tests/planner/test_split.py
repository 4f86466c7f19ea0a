"""Plans for accelerators, which need none to be here."""

import json
import re
from dataclasses import replace
from itertools import combinations_with_replacement, pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import LlamaConfig

import snugfit
from snugfit.modeling.source import open_source
from snugfit.planner.partition import Bin, partition
from snugfit.planner.plan import make_plan
from snugfit.planner.request import Request
from snugfit.planner.search import search
from snugfit.spec.hardware import Accelerator, Hardware, parse_limits
from snugfit.spec.settings import Workload
from snugfit.spec.sizes import GIB, MIB

LLAMA_13B = {"hidden_size": 5120, "intermediate_size": 13824, "num_hidden_layers": 40, "num_attention_heads": 40}
YI_34B = {
    "hidden_size": 7168,
    "intermediate_size": 20480,
    "num_hidden_layers": 60,
    "num_attention_heads": 56,
    "num_key_value_heads": 8,
    "vocab_size": 64000,
}
# Seven blocks, and an embedding of five times one's size.
LOPSIDED = {"hidden_size": 1024, "intermediate_size": 2731, "num_hidden_layers": 7, "vocab_size": 61440}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Of a Llama config with these sizes, which by default are Llama-2-7B's."""
    made = {}

    def of(**sizes):
        if (key := str(sizes)) not in made:
            folder = tmp_path_factory.mktemp("config")
            LlamaConfig(dtype="float16", max_position_embeddings=4096, **sizes).save_pretrained(folder)
            made[key] = open_source(folder)
        return made[key]

    return of


def ask(source, limits, host=512 * GIB, disk=None, context=2048, **options):
    devices = tuple(Accelerator(f"npu:{index}", limit) for index, limit in enumerate(limits))
    hardware = Hardware(host, 400 * MIB, 8, disk, accelerators=devices)
    return Request(source.anatomy, source.measure, hardware, Workload(context), **options)


def every_cut(count, parts):
    for cuts in combinations_with_replacement(range(count + 1), parts - 1):
        yield [range(start, stop) for start, stop in pairwise([0, *cuts, count])]


def fullest(costs, bins, runs):
    return max(b.share(sum(costs[i] for i in run)) for b, run in zip(bins, runs, strict=True) if run)


@given(
    st.lists(st.integers(1, 10**12) | st.integers(1, 9), min_size=1, max_size=9),
    st.lists(st.builds(Bin, st.integers(1, 10**12) | st.integers(1, 40), st.integers(0, 20)), min_size=1, max_size=4),
)
def test_the_partition_equals_brute_force(costs, bins):
    runs = partition(costs, bins)
    assert [index for run in runs for index in run] == list(range(len(costs)))
    assert fullest(costs, bins, runs) == min(fullest(costs, bins, cut) for cut in every_cut(len(costs), len(bins)))


def test_no_device_idles_behind_one_large_piece():
    assert [len(run) for run in partition([10, *[1] * 9], [Bin(100, 0)] * 4)] == [1, 3, 3, 3]


@given(st.lists(st.integers(300, 900), min_size=2, max_size=3), st.booleans(), st.sampled_from([128, 4096]))
def test_a_plans_split_equals_brute_force(source, limits, tied, context):
    model = source(**LOPSIDED, tie_word_embeddings=tied)
    plan = search(ask(model, [limit * MIB for limit in limits], context=context, bits="none"))
    if plan.slots:
        return
    home, anatomy = plan.accelerators[0].memory, plan.anatomy
    overhead, table = home.activations + home.scratch + anatomy.buffer_bytes, 61440 * 1024 * 2
    block = sum(p.nbytes for p in anatomy.params if p.unit == anatomy.blocks[0]) + 2 * 1024 * 2 * context
    logits, sampling, norm = plan.footprint.logit_bytes, 48 * 61440, 2048
    rows = [[logits + sampling + norm + table * (not tied), *[block] * 7, table + logits]]
    rows += [[logits + sampling + norm + table, *[block] * 7]] * tied
    bins = [Bin(limit * MIB, overhead) for limit in limits]
    least = min(fullest(row, bins, cut) for row in rows for cut in every_cut(len(row), len(bins)))
    assert max(stage.peak_bytes / stage.limit_bytes for stage in plan.accelerators) == pytest.approx(least, rel=1e-3)
    assert sum(stage.memory.weights for stage in plan.accelerators) == pytest.approx(anatomy.weight_bytes, rel=1e-3)


@pytest.mark.parametrize(("sizes", "count", "most"), [(LLAMA_13B, 4, 1.03), ({}, 8, 1.12)], ids=["13B", "7B"])
def test_llama_2_splits_evenly(source, sizes, count, most):
    plan = snugfit.plan(source(**sizes).name, hardware=",".join(f"npu:{index}=32GiB" for index in range(count)))
    assert all(stage.blocks for stage in plan.accelerators)
    for loads in ([d.weight_bytes for d in plan.devices], [d.peak_bytes for d in plan.devices]):
        assert len(loads) == count
        assert max(loads) * count / sum(loads) <= most


def test_a_model_that_fits_two_devices_is_left_alone(source):
    plan = snugfit.plan(source(**YI_34B).name, hardware="npu:0=60GiB,npu:1=60GiB,cpu=16GiB", tp=1, pp=1, dp=1)
    assert (plan.fits, plan.bits, plan.offloaded) == (True, None, frozenset())
    assert [len(stage.blocks) for stage in plan.accelerators] == [30, 30]


def test_one_too_small_device_quantizes_or_offloads(source):
    name, machine = source(**YI_34B).name, "cuda:0=30GB,cpu=24GiB"
    quantized, whole = (snugfit.plan(name, hardware=machine, bits=bits) for bits in ("auto", "none"))
    assert quantized.fits
    assert (quantized.bits > 4, quantized.offloaded) == (True, frozenset())
    assert whole.fits
    assert min(whole.pinned_bytes, whole.disk_bytes) > 10 * GIB
    held = sum(device.weight_bytes for device in whole.devices)
    assert held + whole.disk_bytes == pytest.approx(whole.anatomy.weight_bytes, rel=1e-3)


def test_offload_uses_the_device_memory_it_has(source):
    need = search(ask(source(), [64 * GIB], bits=4)).accelerators[0].memory.total
    plans = [search(ask(source(), [int(need * share)], bits=4)) for share in (0.4, 0.6, 0.85, 1.1)]
    assert all(plan.fits and not plan.streamed for plan in plans)
    assert all(a.pinned_bytes > b.pinned_bytes for a, b in pairwise(plans))
    assert plans[-1].pinned_bytes == 0


@given(st.lists(st.integers(0, 6000), min_size=1, max_size=3), st.integers(300, 9000), st.sampled_from([4, "none"]))
@pytest.mark.full
def test_a_plan_fits_exactly_when_every_device_does(source, limits, host, bits):
    plan = search(ask(source(), [limit * MIB for limit in limits], host * MIB, bits=bits))
    assert plan.fits == all(device.peak_bytes <= device.limit_bytes for device in plan.devices)
    assert plan.fits or sum(limits) < 2000 or host < 900
    assert sorted(name for stage in plan.accelerators for name in stage.params) == sorted(
        p.name for p in plan.anatomy.params
    )


@pytest.mark.parametrize(("limits", "host", "disk"), [([300 * MIB] * 2, 64 * GIB, None), ([2 * GIB], GIB, 0)])
def test_the_limits_offered_would_fit(source, limits, host, disk):
    request = ask(source(), limits, host, disk, bits=4)
    plan = make_plan(request)
    assert "over the" in plan.problem
    offered = parse_limits(re.search(r"--memory (\S+) would fit", plan.advice[0])[1]).named
    devices = tuple(replace(device, limit_bytes=offered[device.name]) for device in request.hardware.accelerators)
    assert search(
        replace(request, hardware=replace(request.hardware, limit_bytes=offered["cpu"], accelerators=devices))
    ).fits


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_hardware_from_a_file(source, cli, tmp_path, encoding):
    machine = cli("devices", "--json").json
    machine["devices"] += [{"name": f"npu:{index}", "free_bytes": 10 * GIB} for index in range(4)]
    (tmp_path / "m.json").write_text(json.dumps(machine), encoding)
    plan = cli("plan", source().name, "--hardware", tmp_path / "m.json", "--device", "npu:3,npu:1", "--json").json
    assert [(d["name"], d["limit_bytes"]) for d in plan["devices"][:-1]] == [("npu:3", 9 * GIB), ("npu:1", 9 * GIB)]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--hardware", "absent.json"], "absent.json"),
        (["--hardware", "npu:0=8GiB,cuda:0=8GiB"], "one kind of device"),
        (["--hardware", "gpu:0=8GiB"], "not a kind of device"),
        (["--hardware", "npu:0=8GiB", "--device", "npu:1"], "has no npu:1"),
    ],
)
def test_a_wrong_machine_is_refused(source, cli, options, cause):
    result = cli("plan", source().name, *options)
    assert (result.code, cause in result.err) == (2, True), result.err


def test_the_table_has_a_row_for_each_device(source, cli):
    out = cli("plan", source().name, "--hardware", "npu:0=4GiB,npu:1=2GiB,cpu=4GiB", "--bits", "none").out
    assert re.findall(r"^  (\S+) .* \d+%", out, re.MULTILINE) == ["npu:0", "npu:1", "cpu"]
    assert re.search(r"in host memory and .* on disk. The host computes", out)
