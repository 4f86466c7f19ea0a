"""Real processes over gloo, against one process."""

import json
import os
import re
import signal
import subprocess
import time
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch
from checks import command, contents
from meshes import MESHES, OPTIONS, check_logits, check_training, training_job
from overrides import ADDED, save_overriding
from preferences import KTO_ROWS, PAIR_ROWS, write_rows
from ranks import on_ranks
from tiny import save_tiny
from tuning import DROPOUT, NO_DROPOUT, check_figures, metrics, train

import snugfit
from snugfit import SnugfitError
from snugfit.distributed import remote_calls, wire
from snugfit.modeling.source import open_source

# Three key heads and an odd vocabulary, so that parts are uneven.
UNEVEN = {"num_attention_heads": 6, "num_key_value_heads": 3, "head_dim": 32, "tie_word_embeddings": True}
# The kernel rounds its inputs to int8, which turns a last bit's difference in a sum into a whole step, and each update
# multiplies that. So a packed base is followed for two steps through the kernel, and to the end without it, strictly.
PACKED_TOLERANCE = 2e-3
BASES = {
    "packed": {"task": "lora", "steps": 2},
    "unrounded": {"task": "lora", "kernel": False},
    "lora": {"task": "lora"},
}
TRAINED = ["full-tp", "full-pp", "full-shard", "lora-dp", "packed-tp", "experts-tp"]
OTHERS = [name for base in ("full", *BASES) for mesh in MESHES if (name := f"{base}-{mesh}") not in TRAINED]
OTHERS += ["experts-dp", "experts-shard", "gpt2-tp", "gpt2-pp"]
LOADED = ["lora-tp", "lora-pp", "packed-tp", "packed-pp", "experts-tp", "gpt2-pp"]
OVERRIDDEN = {"lora-tp": "dora on both", "packed-tp": "saved both", "packed-pp": "tokens"}  # the kind of adapter


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    save_tiny(folder / "dense", "qwen3", **UNEVEN, attention_bias=True, intermediate_size=160)
    save_tiny(folder / "experts", "mixtral", num_hidden_layers=2)
    save_tiny(folder / "gpt2", "gpt2", **NO_DROPOUT["gpt2"], n_layer=2)
    save_tiny(folder / "noisy", **DROPOUT["llama"], num_hidden_layers=2)
    snugfit.quantize(folder / "dense", folder / "packed", device="cpu")
    shared = {"full": folder / "dense", "lora": folder / "dense", "unrounded": folder / "packed"}
    return shared | {path.name: path for path in folder.iterdir()}


def training_jobs(names, models, pairs, folder):
    found = {}
    for name in names:
        base, mesh = name.split("-")
        options = BASES.get(base, {"task": "full"}) | MESHES[mesh]
        found[name] = training_job(models[base], pairs, folder / name, recompute=mesh != "dp", device="cpu", **options)
    return found


def check_axis(name, job):
    plan = check_training(job, PACKED_TOLERANCE if "packed" in name else 1e-4)["plan"]
    assert len(plan["ranks"]) == 2
    assert plan["mesh"][name.split("-")[1].replace("shard", "sharded")] in (2, True)


@pytest.fixture(scope="module")
def jobs(models, pairs, tmp_path_factory):
    """Done by two ranks, in this order."""
    found = training_jobs(TRAINED, models, pairs, folder := tmp_path_factory.mktemp("two"))
    for name in LOADED:
        base, mesh = name.split("-")
        adapter = {"adapter": folder / "lora-dp"} if base in ("lora", "packed") else {}
        job = {"verb": "load", "model": models[base], "output": folder / f"logits-{name}", "context": 64, "batch": 2}
        found[f"logits-{name}"] = job | {"device": "cpu"} | adapter | MESHES[mesh]
    for name, kind in OVERRIDDEN.items():
        save_overriding(models["dense"], adapter := folder / f"adapter-{name}", kind, ADDED)
        found[f"overridden-{name}"] = found[f"logits-{name}"] | {"adapter": adapter, "output": folder / f"over-{name}"}
    for steps, mesh in enumerate(("tp", "shard", "pp"), 1):
        options = {"task": "full", "steps": steps, "warmup": 0, "schedule": "constant", "device": "cpu"}
        found[f"resumed-{mesh}"] = training_job(models["full"], pairs, folder / "resumed", **options, **MESHES[mesh])
    for recompute in (True, False):
        options = {"dropout": 0.2, "recompute": recompute, "tp": 2, "device": "cpu"}
        found[f"noisy-{recompute}"] = training_job(models["noisy"], pairs, folder / f"noisy-{recompute}", **options)
    options = {"task": "full", "steps": None, "epochs": 7 / 6, "device": "cpu"}  # the last step has one example
    found["short"] = training_job(models["full"], pairs, folder / "short", **options, **MESHES["dp"])
    found["quantized"] = {"verb": "quantize", "model": models["full"], "output": folder / "quantized", "device": "cpu"}
    on_ranks(2, [*found.values()])
    return found


@pytest.mark.parametrize("name", TRAINED)
def test_training_on_each_axis_follows_one_process(jobs, name):
    check_axis(name, jobs[name])


def test_replicas_reduce_each_blocks_gradients_while_the_blocks_before_it_go_backward(jobs):
    output, blocks = jobs["lora-dp"]["output"], snugfit.plan(jobs["lora-dp"]["model"]).anatomy.blocks
    for rank in range(2):
        result = json.loads(output.with_name(f"{output.name}-{rank}.json").read_text())
        assert result["overlapped"] == [len(blocks) - 1] * OPTIONS["steps"]


@pytest.mark.full
def test_every_other_base_on_each_axis_follows_one_process(models, pairs, tmp_path):
    found = training_jobs(OTHERS, models, pairs, tmp_path)
    on_ranks(2, [*found.values()])
    for name, job in found.items():
        check_axis(name, job)


@pytest.mark.full
def test_preferences_experts_and_dora_on_each_axis_follow_one_process(models, pairs, tmp_path):
    kinds = {
        "dpo": (models["dense"], write_rows(tmp_path / "dpo.jsonl", PAIR_ROWS), {"objective": "dpo"}),
        "kto": (models["dense"], write_rows(tmp_path / "kto.jsonl", KTO_ROWS), {"objective": "kto", "task": "full"}),
        "experts": (models["experts"], pairs, {"targets": "experts"}),
        "balanced": (models["experts"], pairs, {"task": "full", "router_loss": 0.5, "recompute": True}),
        "dora": (models["dense"], pairs, {"dora": True}),
    }
    trained = [
        training_job(model, data, tmp_path / f"{kind}-{mesh}", device="cpu", **options, **MESHES[mesh])
        for kind, (model, data, options) in kinds.items()
        for mesh in MESHES
    ]
    loaded = [
        {"verb": "load", "model": kinds[kind][0], "output": tmp_path / f"logits-{kind}", "context": 64, "batch": 2}
        | {"adapter": tmp_path / f"{kind}-dp", "device": "cpu", "tp": 2}
        for kind in ("experts", "dora")
    ]
    on_ranks(2, trained + loaded)
    for job in trained:
        check_training(job, 1e-3)
    assert [check_logits(job, 2) for job in loaded] == ["native"] * 2


@pytest.mark.parametrize("name", LOADED)
def test_logits_equal_one_process(jobs, name):
    runner = check_logits(jobs[f"logits-{name}"], 2, 10 * PACKED_TOLERANCE if "packed" in name else 1e-5)
    assert runner == ("native" if name.endswith("-tp") else "transformers")


@pytest.mark.parametrize("name", OVERRIDDEN)
def test_an_adapter_with_new_tokens_runs_as_in_one_process(jobs, name):
    check_logits(jobs[f"overridden-{name}"], 2, 10 * PACKED_TOLERANCE if "packed" in name else 1e-5)


def test_a_checkpoint_resumes_on_any_mesh(jobs, tmp_path):
    job = jobs["resumed-pp"]
    options = OPTIONS | {"task": "full", "steps": 4, "warmup": 0, "schedule": "constant"}
    for output in (job["output"], tmp_path / "unbroken"):
        train(job["model"], job["data"], output, **options)
    found, expected = ([line["loss"] for line in metrics(folder)] for folder in (job["output"], tmp_path / "unbroken"))
    assert found == pytest.approx(expected, rel=1e-4)


def test_a_replica_without_examples_adds_nothing(jobs, tmp_path):
    job = jobs["short"]
    train(job["model"], job["data"], tmp_path / "alone", task="full", steps=None, epochs=7 / 6)
    check_figures(job["output"], [(line["loss"], line["grad_norm"]) for line in metrics(tmp_path / "alone")])


def test_parts_draw_the_same_dropout_when_they_run_again(jobs):
    found, expected = (
        [line["grad_norm"] for line in metrics(jobs[f"noisy-{each}"]["output"])] for each in (True, False)
    )
    assert found == expected


def test_ranks_quantize_as_one_process_does(jobs, models, tmp_path):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        alone = snugfit.quantize(models["full"], tmp_path / "alone").path
    finally:
        torch.set_num_threads(threads)
    assert contents(jobs["quantized"]["output"]) == contents(alone)


@pytest.mark.full
def test_all_three_with_offload_on_eight_ranks(models, pairs, tmp_path):
    mesh = {"tp": 2, "pp": 2, "dp": 2, "offload": "disk", "device": "cpu"}
    full = training_job(models["full"], pairs, tmp_path / "full", task="full", shard=True, **mesh)
    lora = training_job(models["lora"], pairs, tmp_path / "lora", shard=False, **mesh)
    on_ranks(8, [full, lora])
    for job in (full, lora):
        plan = check_training(job)["plan"]
        assert (len(plan["ranks"]), plan["training"]["offloaded"]["optimizer"]) == (8, ["disk"])


def test_run_starts_its_own_ranks(cli, models, tmp_path):
    others = set(psutil.Process().children())  # such as a fork server
    (file := tmp_path / "prompts.txt").write_text("a\nWhy is the sky blue?\nb\n")
    line = "run", models["full"], "--input", file, "--max-new-tokens", 4, "--temperature", 0, "--json"
    alone, together = (cli(*line, *mesh) for mesh in ((), ("--dp", 2)))
    assert together.code == 0, together.err
    found, expected = ([json.loads(line) for line in each.out.splitlines()] for each in (together, alone))
    assert [answer["token_ids"] for answer in found] == [answer["token_ids"] for answer in expected]
    line = "run", models["full"], "--prompt", "a", "--max-new-tokens", 4, "--temperature", 1, "--seed", 3, "--json"
    assert cli(*line, "--tp", 2).json["token_ids"] == cli(*line).json["token_ids"]
    assert set(psutil.Process().children()) <= others


@pytest.mark.full
def test_a_dead_rank_stops_all_and_the_rerun_resumes(models, pairs, tmp_path):
    out = tmp_path / "out"
    line = (
        "train",
        models["lora"],
        "--data",
        pairs,
        "-o",
        out,
        "--batch",
        2,
        "--pp",
        2,
        "--save-every",
        1,
        "--memory",
        "1200MiB",
    )

    def interrupted(step, interrupt):
        with subprocess.Popen(command(*line, "--steps", 10**6), stderr=subprocess.PIPE, text=True) as leader:
            while leader.poll() is None and not ((out / "metrics.jsonl").exists() and len(metrics(out)) > step):
                time.sleep(0.05)
            (other,) = psutil.Process(leader.pid).children()
            interrupt(leader, other)
            said = leader.communicate(timeout=30)[1]
        psutil.wait_procs([other], timeout=1)  # it closes its stderr a moment before it is gone
        assert not other.is_running() or other.status() == psutil.STATUS_ZOMBIE
        return leader.returncode, re.findall("error.*", said), said

    code, errors, _ = interrupted(2, lambda leader, other: other.kill())
    assert (code, errors) == (
        1,
        ["error: Rank 1 failed, so all have stopped: it was killed by SIGKILL, perhaps for lack of memory."],
    )
    _, errors, said = interrupted(len(metrics(out)) + 1, lambda leader, other: leader.kill())
    assert (errors, "Resuming after step" in said) == (
        ["error: Rank 0 failed, so all have stopped: it was killed."],
        True,
    )
    code, errors, said = interrupted(len(metrics(out)) + 1, lambda leader, other: os.kill(leader.pid, signal.SIGTERM))
    assert (code, errors, f"Stopped after step {len(metrics(out))}" in said) == (-signal.SIGTERM, [], True)


@pytest.mark.full
@pytest.mark.parametrize("presses", [2, 0])
def test_a_frozen_rank_ends_the_job_and_ctrl_c_works(models, pairs, tmp_path, presses):
    line = command("train", models["gpt2"], "--data", pairs, "-o", tmp_path / "out", "--steps", 10**6, "--dp", 2)
    interruptible = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True, preexec_fn=interruptible) as leader:
        while leader.poll() is None and not ((tmp_path / "out/metrics.jsonl").exists() and metrics(tmp_path / "out")):
            time.sleep(0.05)
        (other,) = (process := psutil.Process(leader.pid)).children()
        addresses = {each.laddr.ip for rank in (process, other) for each in rank.net_connections()}
        other.suspend()
        for _ in range(presses):
            time.sleep(0.5)
            leader.send_signal(signal.SIGINT)
        said = leader.communicate(timeout=10 if presses else 40)[1]
    assert addresses == {"127.0.0.1"}
    assert (leader.returncode != 0, other.is_running()) == (True, False)
    assert presses or "Rank 1 failed, so all have stopped: it gave no sign of life" in said


def test_ranks_exchange_only_named_calls_and_plain_data(llama):
    value = {"a": (1, [None, 2.5], frozenset({Path("b")})), 3: range(2, 9), "hardware": snugfit.plan(llama).hardware}
    assert wire.decode(wire.encode(value)) == value
    assert torch.equal(wire.decode(wire.encode(tensor := torch.randn(2, 3).bfloat16())), tensor)
    with pytest.raises(TypeError, match="cannot be sent"):
        wire.encode(print)
    with pytest.raises(SnugfitError, match="not allowed"):
        wire.decode(wire.encode((1,)).replace(b"tuple", b"os.rm"))
    with pytest.raises(SnugfitError, match="not a known call"):
        remote_calls.named("os:system")


def test_a_rank_that_sees_other_weights_refuses(llama, own):
    message = wire.encode(open_source(folder := own(llama)))
    assert wire.decode(message).name == str(folder)
    save_tiny(folder, num_hidden_layers=1)
    with pytest.raises(SnugfitError, match="Every host needs the same copy"):
        wire.decode(message)
