"""A run that names no length: what it chooses, keeps and says."""

import json
from itertools import count
from pathlib import Path
from unittest import mock

import pytest
import torch
import yaml
from tuning import PAIRS, metrics, train, weights, write_pairs

import snugfit
from snugfit.training import defaults
from snugfit.training.checkpoints import Position
from snugfit.training.monitor import StoppedError
from snugfit.training.scoring import Scorer

UNSIZED = {"steps": None, "lr": None, "warmup": 0.03}


def test_a_few_rows_are_seen_often_and_an_answer_is_shown(cli, llama, tmp_path):
    data, out = write_pairs(tmp_path / "few.jsonl", PAIRS[4:5]), tmp_path / "out"
    outcome = cli("train", llama, "--data", data, "-o", out, "--lr", 0.007, "--batch", 1)
    assert "--epochs 20 --lr 0.007" in outcome.err
    assert "Prompt: Name a bird\nBefore: " in outcome.out
    assert "After:  A wren\nTry it" in outcome.out
    header, text = (out / "README.md").read_text().split("---\n")[1:3]
    assert yaml.safe_load(header)["tags"] == ["snugfit", "sft", "lora"]
    assert all(part in text for part in (f"`./{llama.name}`", "`./few.jsonl`", "| lr | 0.007 |"))
    (out / "README.md").write_text("Mine")
    result = snugfit.train(llama, data, out, epochs=21, batch=1)
    assert (result.steps, (out / "README.md").read_text()) == (21, "Mine")
    assert json.loads((out / "training.json").read_text())["course"]["lr"] == 1e-3


def test_a_run_that_is_stopped_while_it_writes_the_card_writes_it_when_rerun(llama, pairs, tmp_path):
    def open_and_stop(path, mode="r", *arguments, open=Path.open, **options):
        file = open(path, mode, *arguments, **options)
        if path.name.startswith("README.md") and "w" in mode:
            file.close()
            raise KeyboardInterrupt
        return file

    with mock.patch.object(Path, "open", open_and_stop), pytest.raises(KeyboardInterrupt):
        train(llama, pairs, out := tmp_path / "out", steps=1)
    train(llama, pairs, out, steps=1)
    assert [path.name for path in out.glob("README*")] == ["README.md"]
    assert "| steps | 1 |" in (out / "README.md").read_text()


def test_the_answers_are_the_greedy_ones(llama, tmp_path):
    result = train(llama, write_pairs(tmp_path / "rows.jsonl", PAIRS[:2]), tmp_path / "out", **UNSIZED)
    for text, adapter in ((result.answers.before, None), (result.answers.after, result.path)):
        engine = snugfit.Engine(llama, adapter=adapter)
        ids = engine.chat("Hi", temperature=0, max_new_tokens=24).token_ids
        assert text == engine.tokenizer.decode(ids[:-1] if ids[-1] == engine.tokenizer.eos_token_id else ids)


def test_the_step_that_does_best_on_held_out_rows_is_kept(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(defaults, "HOLDING_EXAMPLES", 8)
    monkeypatch.setattr(defaults, "HELD_SHARE", 4)
    monkeypatch.setattr(defaults, "MOST_EPOCHS", 12)
    data = write_pairs(tmp_path / "rows.jsonl", [(f"{n}", letter * 4) for n, letter in enumerate("abcdefgh")])
    options = UNSIZED | {"lr": 0.02, "schedule": "constant", "warmup": 0}
    result = train(llama, data, out := tmp_path / "out", **options)
    tried = {line["step"]: line["eval_loss"] for line in metrics(out) if "eval_loss" in line}
    assert (result.steps, result.kept_step, result.eval_loss) == (24, min(tried, key=tried.get), min(tried.values()))
    assert result.kept_step < 24
    assert "overfitted" in result.advice[0]
    kept = weights(out)
    (out / "adapter_config.json").unlink()
    assert train(llama, data, out, **options).kept_step == result.kept_step
    assert train(llama, data, out, **options | {"steps": 25}).kept_step == result.kept_step
    assert torch.equal(weights(out), kept)
    evaluate, calls = Scorer.evaluate, count()

    def stopping(*arguments):
        if next(calls) == 1 + [*tried].index(result.kept_step):
            raise StoppedError("Stopped.")
        return evaluate(*arguments)

    monkeypatch.setattr(Scorer, "evaluate", stopping)
    with pytest.raises(StoppedError):
        train(llama, data, tmp_path / "stopped", **options)
    assert torch.equal(weights(train(llama, data, tmp_path / "stopped", **options).path), kept)
    monkeypatch.setattr(defaults, "MOST_EPOCHS", result.kept_step / 2)
    assert torch.equal(weights(train(llama, data, tmp_path / "short", **options).path), kept)


@pytest.mark.parametrize(
    ("losses", "held_out", "said"),
    [([2, 2, 2, 2], [], "Little"), ([2, 2, 1, 1], [], ""), ([2, 1], [2, 1.99], "Little"), ([2, 1], [1, 1.01], "")],
)
def test_it_says_when_little_was_learned(losses, held_out, said):
    assert "".join(defaults.advice(losses, held_out, Position(initial_eval_loss=2)))[:6] == said
