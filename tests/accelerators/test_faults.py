"""What only the simulator can stage."""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from checks import command, generated_logits, load_with, logits, relative_error, within_plan
from tiny import token_ids

import snugfit
from snugfit.backends.copies import Copier
from snugfit.io.tensors import OpenFile
from snugfit.kernels import reference
from snugfit.loading import device_probe
from snugfit.loading.assembly import assemble, obtain_weights
from snugfit.loading.planning import plan_here, request_for, require_fit
from snugfit.planner.plan import make_plan
from snugfit.spec.options import parse_options
from snugfit.spec.progress import QUIET
from snugfit.spec.sizes import MIB

FIT = {"device": "npu:0", "context": 32}


@pytest.fixture
def expected(eight_blocks):
    return generated_logits(snugfit.load(eight_blocks, device="cpu", dtype="float32"))


@pytest.fixture
def vendor_matmul(simulated, monkeypatch):
    """Replaces the vendor's matmul with a function of it, and of its arguments."""
    import torch_npu

    real = torch_npu.npu_weight_quant_batchmatmul
    return lambda fake: monkeypatch.setattr(
        torch_npu, real.__name__, lambda *args, **kw: fake(real(*args, **kw), *args)
    )


def test_the_simulator_is_strict(simulated):
    ones = torch.ones(4, device="npu:0")
    simulated.set_capacity(1, MIB)
    for wrong, rule in [
        (ones.double, "float64"),
        (lambda: ones + ones.to("npu:1"), "same device"),
        (lambda: torch.empty(MIB, device="npu:1"), "out of memory"),
    ]:
        with pytest.raises(RuntimeError, match=rule):
            wrong()


def test_all_three_tiers_at_once(simulated, eight_blocks):
    wanted, limit = generated_logits(snugfit.load(eight_blocks, **FIT)), 7 * MIB // 2
    fit = parse_options(memory=limit, **FIT)
    planned = plan_here(eight_blocks, fit)
    source, two_tiers = planned.source, planned.plan
    # The host gets a little less than those two tiers took. This process's earlier peaks are beside the point.
    hardware = replace(two_tiers.hardware, limit_bytes=two_tiers.memory.total - 1, startup_bytes=0)
    plan = require_fit("", make_plan(request_for(source, fit, hardware)))
    torch.npu.reset_peak_memory_stats(0)
    simulated.set_capacity(0, limit)
    model = assemble(source, *obtain_weights(source, fit, plan, QUIET), QUIET).model
    assert plan.streamed
    assert plan.pinned
    assert len(plan.offloaded) < len(plan.anatomy.matrices)
    assert torch.equal(generated_logits(model), wanted)
    assert within_plan(plan)
    step_inputs = 64
    assert 0 < simulated.take_pinned_peak() <= plan.memory.weights + plan.memory.prefetch + step_inputs


def test_what_moves_is_packed_and_moves_on_its_own_stream(simulated, eight_blocks):
    model = load_with(eight_blocks, tier="pinned", **FIT)
    logits(model, token_ids(length=1))
    simulated.take_uploaded_bytes()
    logits(model, token_ids(length=1))
    assert simulated.take_uploaded_bytes() == pytest.approx(model.snugfit_plan.streamed_bytes_per_token, rel=0.1)


@pytest.mark.filterwarnings("ignore:.*kernel failed")
@pytest.mark.parametrize(("fence", "tier"), [("compute_after", "pinned"), ("block_until", "streamed")])
def test_without_a_wait_the_simulator_gives_wrong_logits(simulated, eight_blocks, expected, monkeypatch, fence, tier):
    monkeypatch.setattr(Copier, fence, lambda *_: None)
    assert not relative_error(generated_logits(load_with(eight_blocks, tier=tier, **FIT)), expected) < 0.5


def test_without_the_wait_for_a_free_slot_the_simulator_sees_a_race(simulated, eight_blocks, monkeypatch):
    long_ago = torch.npu.current_stream(0).record_event()
    monkeypatch.setattr(Copier, "computed", lambda _: long_ago)
    with pytest.raises(RuntimeError, match="race"):
        logits(load_with(eight_blocks, tier="pinned", **FIT))


def test_the_vendors_matmul_does_the_work(vendor_matmul, eight_blocks, recwarn):
    calls = []
    vendor_matmul(lambda y, x, weight, *_: calls.append(weight.dtype) or y)
    model = snugfit.load(eight_blocks, **FIT)
    logits(model)
    calls.clear()
    logits(model)
    assert calls == [torch.int32] * 8 * 7 + [torch.int8]
    assert not recwarn.list


def fails(y, *_):
    raise RuntimeError("unsupported shape")


@pytest.mark.parametrize(
    ("fake", "cause"),
    [
        (lambda y, *_: y * 1.1, "off by"),
        (lambda y, *_: y * torch.nan, "off by"),
        (fails, "unsupported shape"),
        (lambda y, *_: -y if y.shape[1] == 768 else y, "off by"),  # no trial is so large
        (lambda y, *_: fails(y) if len(y) == 20 else y, "unsupported shape"),
    ],
    ids=["wrong", "nan", "raises", "wrong when large", "raises later"],
)
def test_a_bad_kernel_is_dropped_with_one_warning(vendor_matmul, eight_blocks, expected, fake, cause):
    vendor_matmul(fake)
    with pytest.warns(UserWarning, match=f"kernel failed on npu:0.*{cause}") as caught:
        found = generated_logits(snugfit.load(eight_blocks, **FIT))
    assert len(caught) == 1
    assert relative_error(found, expected) < 0.08


def test_corrupt_peer_copies_go_through_the_host(simulated, eight_blocks):
    wanted = generated_logits(snugfit.load(eight_blocks, **FIT))
    simulated.break_peer_copies(True)
    with pytest.warns(UserWarning, match="go through the host, because a direct copy arrived corrupted"):
        assert torch.equal(generated_logits(snugfit.load(eight_blocks, context=32)), wanted)


@pytest.mark.full
def test_the_device_check_reports_faults(simulated, vendor_matmul, cli):
    simulated.break_peer_copies(True)
    vendor_matmul(lambda y, *_: y * 2)
    result = cli("devices", "--check")
    assert result.code == 1
    assert re.search(r"npu_weight_quant_batchmatmul kernel +FAILED .*off by", result.out)
    assert re.search(r"copies to other devices +FAILED .*corrupted", result.out)
    assert re.search(r"npu x 4 +tiny model, resident +ok", result.out)


def test_running_out_of_memory_gives_numbers_and_a_limit_that_works(simulated, eight_blocks):
    model = snugfit.load(eight_blocks, **FIT)
    simulated.set_capacity(0, torch.npu.memory_allocated(0) + 20_000)
    with pytest.raises(snugfit.DoesNotFitError, match=r"npu:0 ran out of memory. The plan needs \d") as caught:
        generated_logits(model)
    memory = re.search(r"Try --memory (\S+)\.", str(caught.value))[1]
    del model, caught
    assert generated_logits(snugfit.load(eight_blocks, memory=memory, context=32)).isfinite().all()


def test_a_damaged_weight_is_found_as_it_is_read_once(simulated, eight_blocks, tmp_path, monkeypatch):
    shutil.copytree(eight_blocks, tmp_path / "model")
    read, real = [], OpenFile.read_into
    monkeypatch.setattr(OpenFile, "read_into", lambda self, to, at: read.append(len(to)) or real(self, to, at))
    plan = snugfit.load(tmp_path / "model", **FIT).snugfit_plan
    assert sum(read) < 1.1 * plan.anatomy.weight_bytes
    data = bytearray((path := tmp_path / "model" / "weights-00003.safetensors").read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    with pytest.raises(snugfit.InputError, match="fails its checksum"):
        snugfit.load(tmp_path / "model", **FIT)


def test_the_forecast_rests_on_a_probe_of_the_device_and_its_kernels(simulated, eight_blocks, cache, monkeypatch):
    for name, value in {"PROBE_BYTES": 2**19, "LINK_BYTES": 2**12, "ROWS": 256, "COLS": 256, "MANY_TOKENS": 8}.items():
        monkeypatch.setattr(device_probe, name, value)
    plan = snugfit.plan(eight_blocks, **FIT)
    speeds = plan.hardware.accelerators[0].speeds
    assert (plan.speed_measured, speeds.reading.keys()) == (True, {"affine 4", "affine 8"})
    assert plan.tokens_per_second < speeds.reading["affine 4"] / sum(
        p.count for p in plan.anatomy.matrices if p.scheme.bits == 4
    )
    monkeypatch.setattr(device_probe, "replayed_seconds", lambda *_: pytest.fail("it probed again"))
    assert snugfit.plan(eight_blocks, **FIT).tokens_per_second == plan.tokens_per_second


def test_a_busy_device_gets_less(simulated, eight_blocks):
    for index, size in enumerate([64 * MIB, 64 * MIB, MIB // 4, 64 * MIB]):
        simulated.set_capacity(index, size)
    model = snugfit.load(eight_blocks, context=32)
    assert generated_logits(model).isfinite().all()
    assert [stage.name for stage in model.snugfit_plan.accelerators if not stage.blocks] == ["npu:2"]


def test_a_device_without_bfloat16_computes_in_float16(simulated, eight_blocks, monkeypatch):
    monkeypatch.setattr(torch.npu, "is_bf16_supported", lambda: False)
    assert snugfit.plan(eight_blocks, **FIT).anatomy.dtype == "float16"
    with pytest.raises(snugfit.InputError, match="cannot compute in bfloat16"):
        snugfit.plan(eight_blocks, dtype="bfloat16", **FIT)


def test_a_limit_above_the_devices_memory_is_lowered_with_a_warning(simulated, eight_blocks):
    simulated.set_capacity(0, 100 * MIB)
    with pytest.warns(UserWarning, match=r"1.00 GiB is more than is free of npu:0's memory \(100 MiB\)"):
        plan = snugfit.plan(eight_blocks, memory="1GiB", **FIT)
    assert 80 * MIB < plan.devices[0].limit_bytes < 100 * MIB


def test_calibration_sends_no_bfloat16_to_a_device_without_it(simulated, llama, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.npu, "is_bf16_supported", lambda: False)
    seen, multiply = set(), reference.dense_matmul
    monkeypatch.setattr(
        reference, "dense_matmul", lambda x, *rest: seen.add((x.device.type, x.dtype)) or multiply(x, *rest)
    )
    snugfit.quantize(llama, tmp_path / "out", dtype="float16")
    assert seen == {("npu", torch.float32)}


@pytest.mark.parametrize("device", ["cpu", "npu"])
def test_nothing_assumes_cuda(simulated, llama, monkeypatch, device):
    def refuse(*_, **__):
        pytest.fail("torch.cuda was called")

    for name in ("current_device", "device_count", "mem_get_info", "synchronize", "empty_cache", "Stream", "Event"):
        monkeypatch.setattr(torch.cuda, name, refuse)
    assert logits(snugfit.load(llama, bits=4, method="hqq", device=device)).isfinite().all()


@pytest.mark.parametrize(
    ("name", "value", "advice"),
    [
        ("NPU_VISIBLE_DEVICES", "0", "means nothing.*Set ASCEND_RT_VISIBLE_DEVICES"),
        ("ASCEND_RT_VISIBLE_DEVICES", "2,3", "has no effect. Set it before Python starts"),
        ("ASCEND_RT_VISIBLE_DEVICES", "1,0", "does not ascend.*Set ASCEND_RT_VISIBLE_DEVICES=0,1"),
        ("ASCEND_RT_VISIBLE_DEVICES", "0, 1", "first space.*Set ASCEND_RT_VISIBLE_DEVICES=0,1"),
    ],
)
def test_a_useless_visibility_variable_gets_a_warning(simulated, stored, monkeypatch, name, value, advice):
    monkeypatch.setenv(name, value)
    with pytest.warns(UserWarning, match=advice):
        snugfit.plan(stored)


def test_a_variable_set_in_time_is_obeyed(simulated):
    environment = os.environ | {"ASCEND_RT_VISIBLE_DEVICES": "1,3"}
    found = json.loads(subprocess.check_output(command("devices", "--json"), env=environment))
    assert ([device["name"] for device in found["devices"]], found["warnings"]) == (["npu:0", "npu:1", "cpu"], [])


def test_the_device_is_found_when_torch_and_transformers_came_first(simulated, stored):
    script = f"import torch, transformers, snugfit; print(snugfit.load({str(stored)!r}, device='npu:2').device)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "npu:2"
