"""A run's folder: checkpoints, signals, divergence, and what the command takes and leaves."""

import json
import os
import signal
import sys
import time
from unittest import mock
from xml.etree import ElementTree

import pytest
import torch
from checks import contents, edit_json
from faults import Child
from filelock import FileLock
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tiny import save_tiny
from tuning import DROPOUT, PAIRS, metrics, train, weights, write_pairs

import snugfit
from snugfit import InputError, SnugfitError
from snugfit.cli import terminal
from snugfit.cli.main import main
from snugfit.io.safetensors import SafetensorsWriter
from snugfit.modeling.chunked_loss import Objective
from snugfit.spec.training import StateTiers
from snugfit.training.metrics import Metrics
from snugfit.training.tokens import shuffled


class Killed(BaseException):
    pass


class Listener(snugfit.Progress):
    def __init__(self, on_step=lambda step: None):
        self.on_step, self.notes = on_step, []

    def trained(self, metrics, steps):
        self.on_step(metrics["step"])

    def note(self, message):
        self.notes.append(message)


def on_call(owner, name, count, action):
    """Does `action` before the call of that number."""
    real, calls = getattr(owner, name), iter(range(1, 10**6))

    def patched(*arguments):
        if next(calls) == count:
            action()
        return real(*arguments)

    return mock.patch.object(owner, name, patched)


@pytest.fixture(autouse=True)
def interruptible():
    """A shell has its background jobs ignore SIGINT."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def kill():
    raise Killed


def losses(folder):
    return [(line["step"], line["loss"]) for line in metrics(folder)]


@pytest.mark.parametrize("task", ["lora", "full"])
def test_a_broken_run_ends_as_an_unbroken_one(tmp_path, pairs, task):
    save_tiny(model := tmp_path / "model", **DROPOUT["llama"])
    options = {"task": task, "steps": None, "epochs": 2.7, "save_every": 2, "micro_batch": 1, "recompute": True}
    options |= {"dropout": 0.2} if task == "lora" else {}
    train(model, pairs, whole := tmp_path / "whole", **options)
    out, away = tmp_path / "out", options | {"state_tiers": StateTiers("disk", "disk", "disk")}
    with pytest.raises(Killed), on_call(SafetensorsWriter, "finish", 2, kill):  # while it saves step 4
        train(model, pairs, out, **away)
    assert ([path.name for path in (out / "checkpoints").iterdir()], len(metrics(out))) == (["step-2"], 4)
    with pytest.raises(KeyboardInterrupt), on_call(Objective, "chunk", 5, lambda: signal.raise_signal(signal.SIGINT)):
        train(model, pairs, out, **options)
    stopped = len(metrics(out))
    assert stopped > 2
    assert (out / "checkpoints" / f"step-{stopped}").is_dir()
    train(model, pairs, out, progress=(listener := Listener()), **away)
    assert f"Resuming after step {stopped} of 6." in listener.notes
    assert torch.equal(weights(out), weights(whole))
    assert losses(out) == losses(whole)
    assert metrics(out)[-1]["epoch"] == 16 / 6


@pytest.mark.sample(2)
@pytest.mark.parametrize("ending", ["SIGTERM", "SIGHUP", "closed stderr"])
def test_a_run_that_is_ended_saves_first(tmp_path, llama, pairs, cli, ending):
    line = "train", llama, "--data", pairs, "-o", (out := tmp_path / "out"), "--batch", 2
    child = Child(train_until_ended, (*line, "--steps", 10**6), ending == "closed stderr")
    while not ((out / "metrics.jsonl").exists() and metrics(out)):
        assert child.process.is_alive()
        time.sleep(0.05)
    if ending != "closed stderr":
        second = cli(*line)
        assert (second.code, "Another process" in second.err) == (2, True)
        for _ in range(1 + 3 * (ending == "SIGHUP")):  # a shell passes on its terminal's
            os.kill(child.process.pid, signal.Signals[ending])
            time.sleep(0.002)
    assert child.result().code == -(signal.SIGTERM if ending == "SIGTERM" else signal.SIGHUP)
    assert [path.name for path in (out / "checkpoints").iterdir()] == [f"step-{len(metrics(out))}"]


def train_until_ended(arguments, closing):
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    if closing:
        reader, writer = os.pipe()
        os.dup2(writer, 2)
        sys.stderr = open(2, "w")  # noqa: SIM115
        mock.patch.object(terminal, "LOG_SECONDS", 0).start()
        on_call(Metrics, "add", 3, lambda: os.close(reader)).start()
    main([*map(str, arguments)])


def test_divergence_leaves_the_last_good_checkpoint(tmp_path, llama, pairs):
    out, real = tmp_path / "out", Objective.losses

    def diverging(self, *arguments):
        loss, gradient = real(self, *arguments)
        return loss * (1 if len(metrics(out)) < 4 else float("nan")), gradient

    with (
        pytest.raises(SnugfitError, match=r"loss is nan after 4 steps.*step 2 is intact"),
        mock.patch.object(Objective, "losses", diverging),
    ):
        train(llama, pairs, out, steps=6, save_every=2)
    assert not (out / "adapter_config.json").exists()
    train(llama, pairs, out, steps=6, lr=1e-3, progress=(listener := Listener()))
    assert "Resuming after step 2 of 6, changing lr from 0.003 to 0.001." in listener.notes
    with pytest.raises(SnugfitError, match=r"no checkpoint yet.*float32"):
        train(llama, pairs, tmp_path / "wild", task="full", lr=1e5, dtype="float16")


def test_a_folder_takes_only_its_own_run(tmp_path, llama, stored, pairs):
    first = train(llama, pairs, out := tmp_path / "out", steps=2)
    before = contents(out)
    again = train(llama, pairs, out, steps=2)
    assert (again.plan, again.loss) == (None, first.loss)
    other = write_pairs(tmp_path / "other.jsonl", PAIRS[1:])
    for arguments, options, message in [
        ((llama, other), {}, "other data"),
        ((stored, pairs), {}, "other weights"),
        ((llama, pairs), {"rank": 8}, "rank 16, not 8"),
        ((llama, pairs), {"steps": 2, "lr": 1}, "done 2 steps already"),
        ((llama, pairs), {"steps": 2, "bits": 4}, "bits none, not 4"),
    ]:
        with pytest.raises(InputError, match=message):
            train(*arguments, out, **options)
    assert contents(out) == before
    assert train(llama, pairs, out, steps=3).steps == len(metrics(out)) == 3

    data = bytearray((file := out / "checkpoints" / "step-3" / "rank-0.safetensors").read_bytes())
    data[-5] ^= 1
    file.write_bytes(data)
    with pytest.raises(InputError, match="step-3 is damaged"):
        train(llama, pairs, out, steps=4)
    edit_json(out / "training.json", format_version=3)
    with pytest.raises(InputError, match="newer snugfit"):
        train(llama, pairs, out)
    with pytest.raises(InputError, match="not an empty folder"):
        train(llama, pairs, llama)
    with FileLock(tmp_path / "held" / ".lock"), pytest.raises(InputError, match="Another process"):
        train(llama, pairs, tmp_path / "held")


@pytest.mark.parametrize("count", [1, 2, 17, 300])
def test_each_epoch_takes_every_example_once(count):
    epochs = [
        [shuffled(epoch * count + n, count, seed) for n in range(count)] for epoch, seed in ((0, 0), (1, 0), (0, 1))
    ]
    assert all(sorted(order) == [*range(count)] for order in epochs)
    assert count < 3 or len({*map(tuple, epochs), tuple(range(count))}) == 4


def test_options_from_a_file_and_what_a_run_leaves(cli, tmp_path, llama, pairs):
    config = f"model: {llama}\ndata: {pairs}\nsteps: 9\nlr: 1e-3\nrank: 2\ntargets: [q_proj, v_proj]\nSave-Every: 1\n"
    (tmp_path / "run.yaml").write_text(config + "tensorboard: true\nwarmup: 0\n", encoding="utf-16")
    outcome = cli("train", "--config", tmp_path / "run.yaml", "-o", out := tmp_path / "out", "--epochs", 4)
    assert outcome.code == 0, outcome.err
    assert f"--adapter {out}" in outcome.out
    assert "Loss over 3 steps" in outcome.err
    adapter = json.loads((out / "adapter_config.json").read_text())
    assert (adapter["r"], len(adapter["target_modules"]), metrics(out)[0]["lr"]) == (2, 8, 1e-3)
    (line,) = [each for each in ElementTree.parse(out / "loss.svg").iter() if each.get("stroke") == "#1f77b4"]
    assert len(set(line.get("points").split())) == 3
    events = EventAccumulator(str(out / "tensorboard")).Reload().Scalars("loss")
    assert [event.value for event in events] == pytest.approx([loss for _, loss in losses(out)])
    (tmp_path / "bad.toml").write_text("learning_speed = 3")
    assert "learning_speed, which is not an option" in cli("train", "--config", tmp_path / "bad.toml").err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--steps 2 --epochs 1", "either --steps or --epochs"),
        ("--task full --bits 4", "cannot be tuned in full"),
        ("--targets nothing", "matches nothing. This model has q_proj"),
        ("--lr nan", "lr must be"),
        ("--offload gpu", "not a choice of offload"),
        ("--context 10", "no answer within 10 tokens"),
        ("--columns prompt=question", "has the columns prompt, completion"),
        ("--eval-every 2", "needs --eval-data"),
    ],
)
def test_bad_options_are_explained_and_leave_nothing(cli, tmp_path, llama, pairs, options, message):
    outcome = cli("train", llama, "--data", pairs, "-o", tmp_path / "out", *options.split())
    assert (outcome.code, message in outcome.err, (tmp_path / "out").exists()) == (2, True, False), outcome.err
