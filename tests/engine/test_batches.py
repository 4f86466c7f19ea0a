"""`run --input`."""

import json

import pytest
from checks import edit_json
from tiny import save_tiny

from snugfit import InputError
from snugfit.data.locate import open_data
from snugfit.engine.batch_planning import Prompts

PROMPTS = ["a", "Why is the sky blue?", "héllo, wörld", "b", "c" * 70]
LINES = "".join(json.dumps({"prompt": prompt}, ensure_ascii=False) + "\n" for prompt in PROMPTS)
GREEDY = "--temperature", 0, "--max-new-tokens", 8, "--json"


@pytest.fixture
def file(tmp_path):
    (tmp_path / "prompts.jsonl").write_text(LINES)
    return tmp_path / "prompts.jsonl"


def answers(outcome):
    assert outcome.code == 0, outcome.err
    return [json.loads(line) for line in outcome.out.splitlines()]


def essence(found):
    return [(each["token_ids"], each["text"], each["stop_reason"], each["prompt_tokens"]) for each in found]


def test_each_answer_is_the_one_that_its_prompt_gets_alone(cli, stored, own, file):
    first = cli("run", folder := own(stored), "--prompt", PROMPTS[1], *GREEDY).json["token_ids"]
    (folder / "snugfit-checks.json").unlink()
    edit_json(folder / "generation_config.json", eos_token_id=[first[2]], repetition_penalty=1.2)
    alone = [cli("run", folder, "--prompt", prompt, *GREEDY).json for prompt in PROMPTS]
    assert {answer["stop_reason"] for answer in alone} == {"eos", "length"}
    for options, batch in (((), 5), (("--batch", 2), 2), (("--lookup", "--batch", 3), 3)):
        found = answers(cli("run", folder, "--input", file, *GREEDY, *options))
        assert essence(found) == essence(alone)
        assert (found[0]["plan"]["batch"], found[0]["plan"]["context"]) == (batch, alone[-1]["prompt_tokens"] + 8)


def test_a_model_that_takes_no_padding_gets_none(cli, tmp_path, file):
    save_tiny(tmp_path / "mamba", "mamba")
    together, alone = (answers(cli("run", tmp_path / "mamba", "--input", file, "--batch", n, *GREEDY)) for n in (4, 1))
    assert essence(together) == essence(alone)


def test_plain_output_is_numbered(cli, llama, file):
    outcome = cli("run", llama, "--input", file, "--max-new-tokens", 2)
    assert all(f"[{number}] " in outcome.out for number in range(1, 6))
    assert "5 of 5 answered" in outcome.err


def test_a_prompt_too_long_is_named_before_any_answer(cli, llama, file):
    outcome = cli("run", llama, "--input", file, "--context", 64)
    assert (outcome.code, outcome.out) == (2, "")
    assert "prompts.jsonl, line 5: The prompt is" in outcome.err
    assert cli("run", llama, "--input", file, "--prompt", "a").code == 2


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", json.dumps(PROMPTS, indent=2)),
        ("a.txt", "\r".join(PROMPTS)),
        ("a.csv", "Question;Answer\n" + "".join(f"{prompt};left out\n" for prompt in PROMPTS)),
    ],
    ids=range(3),
)
def test_prompts_come_from_any_data(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    found = [example.prompt() for example in open_data(tmp_path / name)]
    assert found == [[{"role": "user", "content": prompt}] for prompt in PROMPTS]


@pytest.mark.parametrize(
    ("text", "message"), [("\n \n", "holds no prompts"), ('{"prompt": " ", "id": 1}', "empty prompt")]
)
def test_a_missing_prompt_is_explained(tmp_path, text, message):
    (tmp_path / "a.jsonl").write_text(text)
    with pytest.raises(InputError, match=message):
        Prompts(open_data(tmp_path / "a.jsonl"))
