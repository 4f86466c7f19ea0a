"""DPO and KTO: their data, and their losses against the papers' formulas."""

import json
import math

import pytest
import torch
from peft import PeftModel
from preferences import KTO_ROWS, PAIR_ROWS, plain_preferences, write_rows
from tuning import check_figures, metrics, stock, train, weights

import snugfit
from snugfit import InputError
from snugfit.data.examples import DataOptions
from snugfit.data.locate import open_data


@pytest.mark.sample(3)
@pytest.mark.parametrize(
    ("rows", "task", "pack"),
    [(PAIR_ROWS, "lora", True), (PAIR_ROWS, "full", False), (KTO_ROWS, "lora", False), (KTO_ROWS, "full", True)],
    ids=["dpo-lora", "dpo-full", "kto-lora", "kto-full"],
)
def test_losses_follow_a_plain_loop_and_resume_exactly(llama, tmp_path, rows, task, pack):
    data, options = write_rows(tmp_path / "rows.jsonl", rows), {"task": task, "pack": pack, "beta": 0.2, "bits": "none"}
    options |= {
        "schedule": "constant",
        "micro_batch": 1,
        "eval_data": write_rows(tmp_path / "test.jsonl", rows[:2], "?"),
    }
    result, model = train(llama, data, out := tmp_path / "out", **options), stock(llama)
    if task == "lora":
        train(llama, data, start := tmp_path / "start", steps=1, lr=1e-12, **options)
        model = PeftModel.from_pretrained(model, start, is_trainable=True)
    check_figures(out, plain_preferences(model, stock(llama), rows, 0.2), 1e-3)
    assert result.initial_eval_loss == (math.log(2) if rows is PAIR_ROWS else 0.5)
    assert metrics(out)[-1].keys() >= {"reward_accuracy", "reward_margin", "eval_reward_accuracy"}
    for steps in (2, 4):
        train(llama, data, tmp_path / "again", steps=steps, **options)
    assert torch.equal(weights(tmp_path / "again"), weights(out))
    with pytest.raises(InputError, match=r"beta 0\.2, not 0\.1"):
        train(llama, data, out, **options | {"beta": None})


def turn(role, text):
    return {"role": role, "content": text}


ASKED, GOOD, BAD = turn("user", "Why?"), turn("assistant", "Because."), turn("assistant", "No.")
PAIRS = {
    "text": {"prompt": "Why?", "chosen": "Because.", "rejected": "No.", "score_chosen": 8},
    "messages": {"prompt": [ASKED], "chosen": [GOOD], "rejected": [BAD]},
    "whole": {"chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]},
    "repeated": {"prompt": "Why?", "chosen": [ASKED, GOOD], "rejected": [ASKED, BAD], "messages": [ASKED, GOOD]},
    "alpaca": {"instruction": "Why?", "input": "", "chosen": "Because.", "rejected": "No."},
    "sharegpt": {
        "conversations": [{"from": "human", "value": "Why?"}],
        "chosen": {"from": "gpt", "value": "Because."},
        "rejected": {"from": "gpt", "value": "No."},
    },
    "only the rejected": {"messages": [ASKED, GOOD], "rejected_response": "No."},
    "transcripts": {
        "chosen": "\n\nHuman: Why?\n\nAssistant: Because.",
        "rejected": "\n\nHuman: Why?\n\nAssistant: No.",
    },
    "context": {"context": "Why?", "chosen": "Because.", "rejected": "No."},
    "one text": {"chosen": "Why? Because.", "rejected": "Why? No."},
}


def read(tmp_path, rows, objective="auto", columns=None):
    data = open_data(
        write_rows(tmp_path / "rows.jsonl", rows), DataOptions(columns, learning=True, objective=objective)
    )
    return data.objective, list(data)


@pytest.mark.parametrize("name", PAIRS)
def test_every_shape_of_a_pair_gives_the_same_example(tmp_path, name):
    objective, (example,) = read(tmp_path, [PAIRS[name]])
    sides = [[turn(m["role"], m["content"].strip()) for m in side.messages] for side in (example, example.rejected)]
    assert (objective, sides, example.answers) == ("dpo", [[ASKED, GOOD], [ASKED, BAD]], [1])


def test_only_what_differs_and_only_the_judged_answer_count(tmp_path):
    history = [ASKED, turn("assistant", "Earlier."), ASKED]
    assert read(tmp_path, [{"chosen": [*history, GOOD], "rejected": [*history, BAD]}])[1][0].rejected.answers == [3]
    objective, examples = read(tmp_path, [{"messages": [*history, GOOD], "kto_tag": tag} for tag in (True, "false")])
    assert (objective, [(each.answers, each.good) for each in examples]) == ("kto", [([3], True), ([3], False)])
    assert read(tmp_path, [{"q": "a", "up": "b", "down": "c"}], columns="prompt=q,chosen=up,rejected=down")[0] == "dpo"
    assert read(tmp_path, [PAIRS["text"]], columns="completion=chosen")[0] == "sft"
    assert read(tmp_path, [{"prompt": "a", "completion": "b", "label": True, "rejected": None}])[0] == "sft"


@pytest.mark.parametrize(
    ("rows", "objective", "cause"),
    [
        ([{"prompt": "a", "completion": "b", "label": 0}], "auto", "--objective kto"),
        ([{"prompt": "a", "completion": "b", "label": each} for each in (False, 0.5)], "auto", "true or false"),
        ([{"prompt": "a", "completion": "b"}], "kto", "no verdict"),
        ([PAIRS["text"], {"prompt": "a", "completion": "b"}], "auto", "line 2.*no chosen and rejected"),
        ([PAIRS["text"] | {"passage": "Unread."}], "auto", "column passage"),
        ([{"text": "a", "chosen": "The b", "rejected": "The c"}], "auto", "column text"),
        ([{"prompt": "a", "completion": "b", "rejected": False}], "auto", "is preference data"),
        ([PAIRS["whole"] | {"prompt": "Other?"}], "auto", "column prompt"),
    ],
)
def test_a_row_that_would_be_misread_is_refused(tmp_path, rows, objective, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, rows, objective)


def test_the_preview_marks_what_is_avoided_and_equal_sides_are_dropped(cli, llama, tmp_path):
    (path := tmp_path / "rows.csv").write_text("Chosen,Rejected\nSame? a,Same? a\nWhy? Because.,Why? No.\n")
    outcome = cli("train", llama, "--data", path, "--preview", 5, "--json")
    shown = [(each["learned"], "avoided" in each) for each in map(json.loads, outcome.out.splitlines())]
    assert shown == [([" Because.</s>"], False), ([" No.</s>"], True)]
    assert "the objective is DPO" in outcome.err
    assert "1 dropped, with the same answer on both sides" in outcome.err


def test_a_pair_takes_the_memory_of_two_sequences(llama):
    options = {"task": "lora", "context": 64, "recompute": True}
    pair, two = (
        snugfit.plan(llama, objective="dpo", micro_batch=1, **options),
        snugfit.plan(llama, micro_batch=2, **options),
    )
    assert pair.footprint.cache_bytes == two.footprint.cache_bytes
