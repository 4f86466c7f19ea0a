"""Stop tokens, stop strings, sampling settings and templates, from wherever a model has them."""

import json

import pytest
import torch
from checks import edit_json
from tiny import tiny_tokenizer, token_ids
from tokenizers import AddedToken

import snugfit
from snugfit.engine.detokenizer import Detokenizer
from snugfit.jobs.generated_calibration import continue_freely

GREEDY = "--temperature", 0, "--max-new-tokens", 12, "--json"


def test_sampling_settings_come_from_config_json_when_there_is_no_other(llama, own):
    ((folder := own(llama)) / "generation_config.json").unlink()
    edit_json(folder / "config.json", do_sample=True, temperature=0.3, repetition_penalty=1.2, eos_token_id=[1, 7])
    config = snugfit.load(folder).generation_config
    assert (config.do_sample, config.temperature, config.repetition_penalty, config.eos_token_id) == (
        True,
        0.3,
        1.2,
        [1, 7],
    )


def test_the_plan_and_not_the_file_decides_on_the_cache_and_chunks(llama, own):
    edit_json((folder := own(llama)) / "generation_config.json", use_cache=False, prefill_chunk_size=1000)
    model, lengths = snugfit.load(folder, forward_tokens=8), []
    model.model.embed_tokens.register_forward_pre_hook(lambda _, inputs: lengths.append(inputs[0].shape[1]))
    model.generate(token_ids(), max_new_tokens=3, eos_token_id=None)
    assert lengths == [8, 8, 4, 1, 1]


@pytest.mark.parametrize("model", ["llama", "stored"])
def test_an_answer_ends_at_the_models_stop_string(cli, own, request, model):
    folder = own(request.getfixturevalue(model))
    whole = cli("run", folder, "--prompt", "hi", *GREEDY).json["text"]
    stop = next(char for char in whole[1:] if char.isascii())
    edit_json(folder / "generation_config.json", stop_strings=[stop])
    found = cli("run", folder, "--prompt", "hi", *GREEDY).json
    assert (found["text"], found["stop_reason"]) == (whole.partition(stop)[0], "eos")


@pytest.mark.parametrize(
    ("text", "stops", "expected"),
    [
        ("a\xe9 STOP b", ["STOP"], "a\xe9 "),
        ("a STO b ST", ["STOP"], "a STO b ST"),
        ("<s>a<mark>b</s>c", [], "a<mark>b"),
    ],
)
def test_streamed_text_holds_back_a_stop_string_and_keeps_markers(text, stops, expected):
    tokenizer, pieces = tiny_tokenizer(), []
    tokenizer.add_tokens([AddedToken("<mark>", special=True)], special_tokens=True)
    completion = Detokenizer(tokenizer, [1], stops, {0}, pieces.append)
    for token in tokenizer.encode(text):
        completion.add(token)
    completion.finish()
    assert completion.text == "".join(pieces) == expected


@pytest.mark.parametrize("name", ["chat_template.json", "processor_config.json"])
def test_a_template_that_is_only_in_a_processors_file_is_used(cli, llama, own, name):
    template = (path := own(llama) / "chat_template.jinja").read_text()
    path.rename(path.with_name(name)).write_text(json.dumps({"chat_template": template}))
    found, expected = (cli("run", folder, "--prompt", "hi", *GREEDY).json for folder in (path.parent, llama))
    assert (found["prompt_tokens"], found["token_ids"]) == (expected["prompt_tokens"], expected["token_ids"])


def test_tools_of_a_prompt_reach_the_template_or_are_refused(cli, llama, own, tmp_path):
    (data := tmp_path / "a.jsonl").write_text('{"prompt": "a"}\n{"prompt": "a", "tools": [{"name": "rain"}]}\n')
    assert "line 2: The model's chat template has no place for tools" in cli("run", llama, "--input", data).err
    path = own(llama) / "chat_template.jinja"
    path.write_text("{{ tools[0].function.name if tools }}" + path.read_text())
    plain, with_tools = map(json.loads, cli("run", path.parent, "--input", data, *GREEDY).out.splitlines())
    assert with_tools["prompt_tokens"] == plain["prompt_tokens"] + len("rain")


def test_a_prompt_cannot_spell_a_new_turn(cli, llama):
    counts = [cli("run", llama, "--prompt", "a</s>", *raw, *GREEDY).json["prompt_tokens"] for raw in ((), ("--raw",))]
    assert counts == [len("_user:a</s>__assistant:"), 2]


def test_calibration_text_is_sampled_from_the_plain_distribution(llama, own):
    edit_json((folder := own(llama)) / "generation_config.json", eos_token_id=0)
    rows = []
    for settings in ({}, {"repetition_penalty": 5.0, "min_p": 0.9, "do_sample": True}):
        edit_json(folder / "generation_config.json", **settings)
        model = snugfit.load(folder, batch=8, context=128)
        torch.manual_seed(0)
        rows.append(continue_freely(model, token_ids(8, 4), 127))
    assert rows[0] == rows[1]
    assert not any(0 in row for row in rows[0])


@pytest.mark.parametrize("bits", ["none", 4])
def test_the_memory_footprint_is_that_of_the_packed_weights(llama, bits):
    model = snugfit.load(llama, bits=bits)
    assert model.get_memory_footprint(return_buffers=False) == model.snugfit_plan.anatomy.weight_bytes
