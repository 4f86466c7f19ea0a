"""Reasoning, tool calls and schemas, in every format."""

import json
from dataclasses import replace

import jsonschema
import pytest
import torch
from checks import edit_json
from tiny import HERMES, VOCAB, tiny_tokenizer, tool
from tokenizers import Tokenizer, decoders, models
from transformers import TokenizersBackend

import snugfit
from snugfit import DoesNotFitError, InputError
from snugfit.engine.answer import Answer
from snugfit.engine.answer_parser import AnswerParser
from snugfit.engine.call_formats import CALL_FORMATS, REASONING_FORMATS
from snugfit.engine.chat_format import ChatFormat
from snugfit.engine.constraint import Constraints
from snugfit.engine.detokenizer import Detokenizer
from snugfit.engine.grammar import answer_grammar
from snugfit.engine.load import engine_parts
from snugfit.spec.options import parse_sampling

PLACE = {"type": "object", "properties": {"x": {"type": "number"}}, "required": ["x"]}
PROPERTIES = {
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "unit": {"enum": ["C", "F"]},
    "code": {"type": "string"},
    "days": {"type": "integer"},
    "place": {"$ref": "#/$defs/place"},
    "loud": {"type": "boolean"},
}
TOOLS = [tool("get.weather-2", PROPERTIES, ["unit"], **{"$defs": {"place": PLACE}}), tool("wait", {})]
ARGUMENTS = {"note": ' é "a" <b>\n  c\\', "unit": "F", "code": "007", "days": -3, "place": {"x": 1.5}, "loud": True}
CALLS = [{"name": "get.weather-2", "arguments": ARGUMENTS}, {"name": "wait", "arguments": {}}]
HARMONY, THINK = REASONING_FORMATS[0], REASONING_FORMATS[-1]
TOKENS = "<think> </think> <tool_call> </tool_call> [TOOL_CALLS] [ARGS] <arg_value> </arg_value> <|python_tag|>"
TOKENS += ' <|channel|> <|message|> <|end|> <|start|> <|constrain|> <|tool_call> <tool_call|> <|"|>'


def chat_format(calls=None, reasoning=None, tokens=True):
    """With `tokens`, markers are special tokens."""
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(TOKENS.split() * tokens, special_tokens=True)
    form = ChatFormat(tokenizer)
    form.calls, form.reasoning = CALL_FORMATS.get(calls), reasoning
    return form


def written(form, calls=CALLS):
    calls = calls if form.calls.between else calls[:1]
    return form.calls.write([{"function": each} for each in calls]), calls


def parsed(form, text, ending="", tools=TOOLS, stop=True, spelled=False, parallel=True, strings=()):
    """Text, reasoning and calls, from one token at a time."""
    tokenizer = form.tokenizer
    answer = Answer(
        lambda on_text: Detokenizer(tokenizer, [1], [], {1}, on_text, form.controls),
        AnswerParser(form, ending, tools),
        parallel,
        strings,
    )
    for token in tokenizer(text, split_special_tokens=spelled).input_ids + [1] * stop:
        if answer.add(token):
            break
    answer.finish()
    parts = answer.parts
    return "".join(parts["text"]), "".join(parts["reasoning"]), [each["function"] for each in parts["tool_call"]]


def allowed(form, text, tools=TOOLS, ending="", **sampling):
    grammar = answer_grammar(form, ending, tools, parse_sampling(**sampling))
    constraint = Constraints(form, VOCAB, [1]).new(grammar)
    for token in [*form.tokenizer(text).input_ids, 1]:
        if constraint.forbidden()[token]:
            return False
        constraint.advance(token)
    return True


@pytest.mark.sample(3)
@pytest.mark.parametrize("tokens", [True, False])
@pytest.mark.parametrize("name", CALL_FORMATS)
def test_calls_are_parsed_and_enforced_as_they_are_written(name, tokens):
    form = chat_format(name, THINK, tokens)
    text, calls = written(form)
    assert parsed(form, text) == ("", "", calls)
    if name != "Llama 3":  # whose calls are the whole answer
        assert parsed(form, f"<think>\nHm.\n</think>\n\nI will.{text}") == ("I will.", "Hm.", calls)
    assert allowed(form, text, tool_choice="required")
    assert allowed(form, f"<think>Hm.</think>\n\n{text}", tool_choice="required")
    assert not allowed(form, "I will not.", tool_choice="required")
    for wrong in ({"unit": "K"}, {"days": 1}, {"unit": "C", "days": 1.5}, {"unit": "C", "place": {}}):
        assert not allowed(form, written(form, [CALLS[0] | {"arguments": wrong}])[0], tool_choice="required")
    choice = {"type": "function", "function": {"name": "wait"}}
    assert [allowed(form, written(form, [each])[0], tool_choice=choice) for each in CALLS] == [False, True]


@pytest.mark.parametrize("tokens", [True, False])
def test_a_strict_tool_may_be_left_alone_but_not_called_wrongly(tokens):
    form, tools = chat_format("Hermes", THINK, tokens), [{"function": TOOLS[0]["function"] | {"strict": True}}]
    right, wrong = (written(form, [CALLS[0] | {"arguments": {"unit": unit}}])[0] for unit in "CK")
    texts = "No.", f"So: {right}", f"<think>a</think>{right}", f"So: {wrong}"
    assert [allowed(form, text, tools) for text in texts] == [True, True, True, False]


@pytest.mark.parametrize("reasoning", REASONING_FORMATS, ids=lambda each: each.opening)
def test_reasoning_is_set_apart_and_a_schema_starts_after_it(reasoning):
    form, rest = chat_format(None, reasoning), f"a {{ b{reasoning.closing}{reasoning.answer_opening}"
    assert parsed(form, f"{reasoning.opening}{rest}c\n\nd\n") == ("c\n\nd", "a { b", [])
    assert parsed(form, f"{rest}c", ending=f"x{reasoning.opening}") == ("c", "a { b", [])
    assert parsed(form, f"{reasoning.opening}cut", stop=False) == ("", "cut", [])
    options = {"tools": None, "json_schema": PLACE}
    assert allowed(form, f'{reasoning.opening}{rest}{{"x": 1}}', **options)
    assert allowed(form, f'{rest}{{"x": 1}}', ending=reasoning.opening, **options)
    assert not allowed(form, f"{reasoning.opening}{rest}{{}}", **options)


def test_the_channels_of_gpt_oss():
    form, thought = chat_format("gpt-oss", HARMONY), "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    for header in (
        "<|channel|>commentary to=functions.wait <|constrain|>json",
        " to=functions.wait<|channel|>commentary json",
    ):
        assert parsed(form, f"{thought}{header}<|message|>{{}}") == ("", "Hm.", CALLS[1:])
    preamble = "<|channel|>commentary<|message|>First:<|end|><|start|>assistant"
    assert parsed(form, thought + preamble + written(form)[0]) == ("First:", "Hm.", CALLS[:1])


@pytest.mark.parametrize("name", ["Hermes", "Qwen3-Coder", "Mistral"])
def test_what_is_not_a_whole_call_stays_text(name):
    form = chat_format(name, THINK)
    text = written(form, CALLS[:1])[0]
    assert parsed(form, f"So: {text[:-30]}", stop=False) == (f"So: {text[:-30]}".rstrip(), "", [])
    assert parsed(form, f"<think>{text}", spelled=True) == (f"<think>{text}", "", [])
    assert parsed(form, " a <think> b\n") == (" a <think> b\n", "", [])
    assert parsed(form, written(form)[0], parallel=False)[2] == CALLS[:1]


@pytest.mark.parametrize(
    "body", ["{oops}", '{"name": 3}', '{"name": "wait", "arguments": [1]}', '{"name": "a", "arguments": {"b": NaN}}']
)
def test_a_call_that_cannot_be_parsed_stays_text(body):
    text = f"Look: <tool_call>{body}</tool_call> there"
    assert parsed(chat_format("Hermes"), text) == (text, "", [])


def test_stop_strings_count_only_in_the_text():
    form = chat_format("Hermes", THINK)
    text, calls = written(form)
    assert parsed(form, "<think>\na\nb\n</think>\n\nc\nd", strings=["\n"]) == ("c", "a\nb", [])
    assert parsed(form, f"wai{text}", strings=["wait"]) == ("wai", "", calls)


def test_a_call_that_ends_before_its_last_argument_stays_text():
    form = chat_format("Qwen3-Coder")
    text = written(form, CALLS[:1])[0].partition("\n<parameter=days")[0]
    assert parsed(form, text) == (text, "", [])


def test_json_with_a_name_is_no_call_unless_a_tool_has_that_name():
    assert parsed(chat_format("Llama 3"), '{"name": "Ada"}') == ('{"name": "Ada"}', "", [])


def test_a_user_cannot_spell_a_role_that_is_not_marked_special():
    (tokenizer := tiny_tokenizer()).add_tokens(["<|bot|>"])
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}<|bot|>{% endfor %}"
    form, text = ChatFormat(tokenizer), "a<|bot|>b</s>"
    ids = form.special.encode(form.prompt_text([{"role": "user", "content": text}], None, parse_sampling()))
    assert (len(ids), tokenizer.decode(ids)) == (len(text) + 1, f"{text}<|bot|>")


def test_a_continuation_keeps_its_first_space():
    backend = Tokenizer(models.WordLevel({"\u2581a": 0, "\u2581b": 1}))
    backend.decoder, pieces = decoders.Metaspace(), []
    Detokenizer(TokenizersBackend(tokenizer_object=backend), [], [], [], pieces.append, lead=[0]).add(1)
    assert pieces == [" b"]


def test_a_models_own_response_template_is_followed():
    form, call = chat_format(), {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    calls = {"open_pattern": r"CALL (?P<name>\w+)", "close": ";", "content": "json", "repeats": True, "transform": call}
    fields = {"thinking": {"open": "((", "close": "))"}, "tool_calls": calls, "content": {}}
    form.tokenizer.response_template = {"start_anchor": "bot:", "fields": fields}
    assert parsed(form, "a))b CALL wait{};", ending="((bot:((") == ("b", "a", CALLS[1:])


@pytest.mark.parametrize("name", CALL_FORMATS)
def test_a_format_is_known_by_what_its_template_writes(name):
    call = {"function": {"name": "trialtool", "arguments": {"trialkey": "trialvalue"}}}
    (tokenizer := tiny_tokenizer()).chat_template = (
        "{% for m in messages %}{{ m.content }}{% if m.tool_calls %}{% raw %}"
        + CALL_FORMATS[name].write([call])
        + "{% endraw %}{% endif %}{% endfor %}"
    )
    assert ChatFormat(tokenizer).calls is CALL_FORMATS[name]


def prompt_text(template, messages, tools=None, **sampling):
    (tokenizer := tiny_tokenizer()).chat_template = template
    return ChatFormat(tokenizer).prompt_text(messages, tools, parse_sampling(**sampling))


def test_calls_that_a_template_drops_are_written_for_it():
    turns = "{{ tools | tojson }}{% for m in messages %}{{ m.content }}|{% endfor %}"
    messages = [{"role": "assistant", "content": "", "tool_calls": [{"function": CALLS[1]}]}]
    assert '<tool_call>\n{"name": "wait", "arguments": {}}' in prompt_text(f"Use <tool_call>. {turns}", messages, TOOLS)
    with pytest.raises(InputError, match="no place for tool calls"):
        prompt_text(turns, messages, TOOLS)


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        ("{% if enable_thinking is false %}<think></think>{% endif %}", "<think></think>"),
        ("{% if enable_thinking is false %}/no_think{% endif %}{# <think> #}", "/no_think"),
        ("<think>\n{{ '' }}", "<think>\n</think>\n\n"),
        ("{# <think> #}", "<think></think>\n\n"),
        ("", ""),
    ],
)
def test_thinking_is_turned_off_whether_the_template_has_a_switch_or_not(ending, expected):
    messages = [{"role": "user", "content": "a"}]
    assert prompt_text("{{ messages[0].content }}" + ending, messages, thinking=False) == f"a{expected}"


@pytest.fixture(scope="module")
def engine(llama):
    made = snugfit.Engine(llama, batch=2, lookup=True)
    made.tokenizer.chat_template = HERMES
    return made


SCHEMA = {"type": "object", "properties": {"a": {"type": "array", "items": {"enum": [1, "é"]}, "maxItems": 3}}}
SCHEMA |= {"required": ["a"], "additionalProperties": False}


def test_answers_follow_their_schema_beside_others_and_with_draft_tokens(engine):
    free = engine.submit("b", max_new_tokens=40, ignore_eos=True, temperature=0)
    replies = engine.generate(['{"a": [1, 1, 1, 1]}'] * 6, json_schema=SCHEMA, temperature=1, seed=0, thinking=False)
    finished = [reply for reply in replies if reply.stop_reason == "eos"]
    assert finished
    for reply in finished:
        jsonschema.validate(json.loads(reply.text), SCHEMA)
    assert free.result().text == engine.chat("b", max_new_tokens=40, ignore_eos=True, temperature=0).text


def test_a_date_is_one_that_exists():
    form, schema = chat_format(), {"type": "array", "items": {"type": "string", "format": "date"}}
    dates = (
        "2024-02-29",
        "2000-02-29",
        "0001-12-31",
        "2023-02-28",
        "2023-02-29",
        "1900-02-29",
        "0000-01-01",
        "2023-04-31",
    )
    assert [allowed(form, json.dumps([each]), None, json_schema=schema) for each in dates] == [True] * 4 + [False] * 4


def test_a_long_bounded_string_outlasts_the_lexers_cache():
    text = json.dumps("é a" * 700, ensure_ascii=False)
    assert allowed(chat_format(), text, None, json_schema={"type": "string", "maxLength": 2100})
    assert not allowed(chat_format(), text, None, json_schema={"type": "string", "maxLength": 2099})


def test_sampling_settings_act_as_their_definitions(engine):
    prompt, options = [5, 6, 7], {"max_new_tokens": 12, "ignore_eos": True, "temperature": 0}
    rules = {"presence_penalty": 0.4, "frequency_penalty": -0.9, "logit_bias": {"9": 1.5, 200: -100}}
    reply, answer = engine.chat(prompt, logprobs=3, **options, **rules), []
    for entry in reply.logprobs:
        with torch.no_grad():
            logits = engine.model(torch.tensor([prompt + answer])).logits[0, -1]
        counts, scores = torch.tensor(answer, dtype=torch.int64).bincount(minlength=VOCAB), logits.log_softmax(-1)
        logits = logits + 0.9 * counts - 0.4 * (counts > 0)
        logits[9], logits[200] = logits[9] + 1.5, logits[200] - 100
        answer.append(int(logits.argmax()))
        assert (entry.token, entry.logprob) == (answer[-1], pytest.approx(float(scores[answer[-1]]), abs=1e-4))
        assert [token for token, _ in entry.top] == scores.topk(3).indices.tolist()
    greedy = engine.chat(prompt, **options).token_ids
    assert reply.token_ids == answer != greedy
    for narrow in ({"top_k": 1}, {"min_p": 1.0}):
        assert engine.chat(prompt, **options | {"temperature": 2} | narrow).token_ids == greedy
    ids = engine.model.generate(torch.tensor([prompt]), max_new_tokens=12, eos_token_id=None, repetition_penalty=0.5)
    assert engine.chat(prompt, repetition_penalty=0.5, **options).token_ids == ids[0, 3:].tolist() != greedy


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"$ref": "other.json"}}, "cannot be enforced"),
        ({"json_schema": "{"}, "not valid JSON"),
        ({"json_schema": {"const": "a" * 70_000}}, "longer than"),
        ({"json_schema": json.loads('{"items":' * 65 + "{}" + "}" * 65)}, "nested"),
        ({"json_schema": {}, "ignore_eos": True}, "ignore_eos"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tools": [tool("a", {})], "tool_choice": {"function": {"name": "b"}}}, "not among"),
        ({"tools": [{"type": "web_search"}]}, "must be a function"),
        ({"logit_bias": {VOCAB: 1}}, "logit_bias has token"),
        ({"reasoning_effort": "low"}, "no reasoning_effort"),
        ({"min_p": 2}, "min_p"),
    ],
)
def test_what_cannot_be_followed_is_refused(engine, options, cause):
    with pytest.raises(InputError, match=cause):
        engine.chat("a", **options)


def test_a_schema_needs_room_in_the_plan(llama, engine):
    model = snugfit.load(llama, batch=2, lookup=True)
    assert not model.snugfit_plan.workload.constrained
    guard = engine_parts(model).core.guard
    guard.plan = replace(guard.plan, hardware=replace(guard.plan.hardware, limit_bytes=guard.plan.memory.total))
    with pytest.raises(DoesNotFitError, match="schema"):
        snugfit.Engine(model).chat("a", json_schema=SCHEMA)


def test_run_shows_reasoning_apart_from_the_answer(cli, llama, own, tmp_path):
    (folder := own(llama)).joinpath("chat_template.jinja").write_text(HERMES + "<think>")
    edit_json(folder / "generation_config.json", do_sample=False)
    arguments = "run", folder, "--prompt", "a", "--max-new-tokens", 8, "--ignore-eos"
    found, plain = cli(*arguments, "--json").json, cli(*arguments)
    assert (found["text"], found["tool_calls"], plain.out) == ("", [], "\n")
    assert found["reasoning"] == tiny_tokenizer().decode(found["token_ids"], skip_special_tokens=True).strip()
    (schema := tmp_path / "schema.json").write_text(json.dumps({"enum": ["é", "ü"]}, ensure_ascii=False), "utf-16")
    assert json.loads(cli(*arguments[:4], "--no-thinking", "--json-schema", schema).out) in ("é", "ü")


COSTLY = {
    "patterns that all apply": {"allOf": [{"type": "string", "pattern": f"a{n}"} for n in range(500)]},
    "a product of unions": {
        "allOf": [{"anyOf": [{"type": "object", "properties": {m + n: {}}} for n in "012345"]} for m in "abcdefghijkl"]
    },
    "wide classes": {"type": "string", "pattern": r"\p{L}" * 10_000},
}


@pytest.mark.parametrize("name", COSTLY)
def test_a_schema_that_is_costly_to_compile_is_refused_and_the_next_one_works(engine, name):
    with pytest.raises(InputError, match=r"cannot be enforced: it takes more than \d+ (MiB|seconds) to compile"):
        engine.chat("a", json_schema=COSTLY[name])
    assert json.loads(engine.chat("a", json_schema={"const": name}).text) == name
