"""Which tokens of an example are learned, under templates with the habits of real families'."""

import json
from contextlib import ExitStack
from datetime import datetime

import pytest
from test_data import lines, saved, table
from tiny import save_tiny, tiny_tokenizer
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import GenerationConfig, PreTrainedTokenizerFast
from tuning import train

import snugfit
from snugfit import InputError
from snugfit.data.chat_template import ChatTemplate
from snugfit.data.locate import open_data
from snugfit.data.loss_masks import Marker
from snugfit.data.shapes import Example
from snugfit.io.spill import Spill
from snugfit.training.tokens import Lengths, TokenizedData

CALLS = "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
THOUGHT = "{% if loop.last and m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>{% endif %}"


def template(body="{{ m.content }}" + CALLS, close="</s>", before="", invite=""):
    turns = "{% for m in messages %}<s>{{ m.role[0] }}:" + body + close + "{% endfor %}"
    return before + turns + "{% if add_generation_prompt %}<s>a:" + invite + "{% endif %}"


def turns(*texts):
    """The user's and the assistant's by turns, unless one is a message already."""
    roles = ("user", "assistant") * len(texts)
    return [t if isinstance(t, dict) else {"role": role, "content": t} for role, t in zip(roles, texts, strict=False)]


CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": '{"key": "v"}'}}]}
WITH_CALL = turns("q", CALL, {"role": "tool", "content": "R"}, "x")
THINKING = turns("q", {"role": "assistant", "content": "x", "thinking": "hm"}, "p", "<think>so</think>y")


def tokenized(path, context=None, raw=False, stops=(), **changes):
    """Each example as text, with what is learned in brackets; and the data."""
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens([AddedToken(each, special=True) for each in ("<end>", "<return>")], special_tokens=True)
    for name, value in changes.items():
        setattr(tokenizer, name, value)
    marker = Marker(tokenizer, raw, datetime(2001, 2, 3), tokenizer.convert_tokens_to_ids(list(stops)))
    with ExitStack() as stack:
        spills = [stack.enter_context(Spill(path.parent)) for _ in range(2)]
        data = TokenizedData(open_data(path), spills, 300, Lengths(context or 64, context or 99, cutting=bool(context)))
        data.fill(tokenizer, marker, lambda amount: None)
        pieces = [
            zip(map(tokenizer.decode, e.ids), e.learned, strict=True) for e in map(data.__getitem__, range(len(data)))
        ]
    return ["".join(f"[{text}]" if on else text for text, on in each).replace("][", "") for each in pieces], data


@pytest.fixture
def marked(tmp_path):
    def mark(messages, chat_template, **options):
        path = saved(tmp_path, "a.jsonl", lines([{"messages": messages}]))
        return tokenized(path, chat_template=chat_template, **options)[0]

    return mark


@pytest.mark.parametrize(
    ("messages", "chat_template", "expected"),
    [
        (turns(*"qxpy"), template(close="</s> "), ["<s>u:q</s> <s>a:[x</s>] <s>u:p</s> <s>a:[y</s>]"]),
        (turns(*"xxxx"), template(), ["<s>u:x</s><s>a:[x</s>]<s>u:x</s><s>a:[x</s>]"]),
        (WITH_CALL, template(), ['<s>u:q</s><s>a:[f{"key": "v"}</s>]<s>t:R</s><s>a:[x</s>]']),
        # Only the last answer gets a thought, if an empty one.
        (
            WITH_CALL,
            template(THOUGHT + "{{ m.content }}" + CALLS),
            ['<s>u:q</s><s>a:[f{"key": "v"}</s>]<s>t:R</s><s>a:[<think></think>x</s>]'],
        ),
        (
            THINKING,
            template("{{ m.content if loop.last else m.content.split('</think>')[-1] }}{# <think> #}"),
            [
                "<s>u:q</s><s>a:[<think>\nhm\n</think>\n\nx</s>]",
                "<s>u:q</s><s>a:\n\nx</s><s>u:p</s><s>a:[<think>so</think>y</s>]",
            ],
        ),
        (
            THINKING[:2],
            template(THOUGHT + "{{ m.content }}", invite="<think>"),
            ["<s>u:q</s><s>a:<think>[hm</think>x</s>]"],
        ),
        (turns("q", "<b>"), template(invite="<think>"), ["<s>u:q</s><s>a:[<b></s>]"]),
        # It wants a call's arguments as text.
        (
            WITH_CALL[:2],
            template("{{ m.content }}" + CALLS.replace(" | tojson", " + ''")),
            ['<s>u:q</s><s>a:[f{"key": "v"}</s>]'],
        ),
        (
            WITH_CALL[:2],
            template("{{ m.content }}" + CALLS.replace(" | tojson", "")),
            ['<s>u:q</s><s>a:[f{"key": "v"}</s>]'],
        ),
        # It reads only lists of parts.
        (turns(*"qx"), template("{% for p in m.content %}{{ p.text }}{% endfor %}"), ["<s>u:q</s><s>a:[x</s>]"]),
        # It closes a turn with a token that is no stop token of the model's, and the text with one that is.
        (
            turns(*"qxpy"),
            template(close="<end>") + "{{ '</s>' if not add_generation_prompt }}",
            ["<s>u:q<end><s>a:[x<end>]<s>u:p<end><s>a:[y<end>]"],
        ),
        # The next turn's header ends an answer.
        (turns(*"qxpy"), template(close=""), ["<s>u:q<s>a:[x<s>]u:p<s>a:[y<s>]"]),
        # It has no special token at all.
        (
            turns(*"qxpy"),
            template(close="{{ '\\n\\n' }}").replace("<s>", ""),
            ["u:q\n\na:[x</s>]", "u:q\n\na:x\n\nu:p\n\na:[y</s>]"],
        ),
    ],
    ids=range(13),
)
def test_exactly_the_answers_and_their_stop_tokens_are_learned(marked, messages, chat_template, expected):
    assert marked(messages, chat_template) == expected


def test_an_answer_is_learned_with_the_token_that_ends_a_last_turn(marked):
    closing = template(close="{{ '<return>' if loop.last and m.role == 'assistant' else '<end>' }}")
    assert marked(turns(*"qxpy"), closing, stops=["<return>"]) == [
        "<s>u:q<end><s>a:[x<return>]",
        "<s>u:q<end><s>a:x<end><s>u:p<end><s>a:[y<return>]",
    ]


@pytest.mark.parametrize(
    ("messages", "chat_template", "message"),
    [
        (WITH_CALL, template("{{ m.content }}"), "drops the tool call"),
        (WITH_CALL, template("{{ m.content }}" + CALLS.replace("c.function.arguments", "1")), "drops the tool call"),
        (WITH_CALL, template("{{ m.content if m.role != 'tool' }}" + CALLS), "results of tool calls"),
        (THINKING[:2], template(), "drops the reasoning"),
        (THINKING[2:], template("{{ m.content.split('</think>')[-1] }}"), "drops the reasoning"),
        (
            turns("q", CALL | {"content": "Wait."}),
            template("{{ m.content if not m.tool_calls }}" + CALLS),
            "drops the text",
        ),
        (WITH_CALL, None, "need a chat template"),
    ],
    ids=range(7),
)
def test_what_a_template_drops_is_refused(marked, messages, chat_template, message):
    with pytest.raises(InputError, match=f"line 1: .*{message}"):
        marked(messages, chat_template)


@pytest.mark.parametrize(
    "chat_template",
    [
        template(before="{{ raise_exception('No.') if messages[0].role == 'system' }}"),
        template().replace("in messages", "in messages if m.role != 'system'"),
    ],
    ids=["raises", "drops"],
)
def test_a_system_message_that_a_template_has_no_place_for_joins_the_prompt(marked, chat_template):
    messages = [{"role": "system", "content": "Be brief."}, *turns(*"qx")]
    assert marked(messages, chat_template) == ["<s>u:Be brief.\n\nq</s><s>a:[x</s>]"]


def test_a_later_system_message_that_a_template_drops_joins_the_next_prompt(marked):
    first_only = template().replace("in messages", "in messages if m.role != 'system' or m == messages[0]")
    first, later = ({"role": "system", "content": text} for text in "AB")
    assert marked([first, *turns(*"qx"), later, *turns(*"py")], first_only) == [
        "<s>s:A</s><s>u:q</s><s>a:[x</s>]<s>u:B\n\np</s><s>a:[y</s>]"
    ]


def test_tools_that_a_template_drops_are_refused_even_if_a_call_names_them(tmp_path):
    path = saved(tmp_path, "a.jsonl", lines([{"messages": WITH_CALL, "tools": [{"name": "f"}]}]))
    with pytest.raises(InputError, match=r"no place for tools.*--columns tools="):
        tokenized(path, chat_template=template())
    listing = template(before="{% for t in tools or [] %}{{ t.function.name }};{% endfor %}")
    assert tokenized(path, chat_template=listing)[0][0].startswith("f;<s>u:q")


@pytest.mark.parametrize(
    "content",
    [
        "<think>\nhm\n</think>\n\nx",
        [{"type": "thinking", "text": "hm"}, {"type": "text", "text": "x"}],
        [{"type": "thinking", "thinking": "hm"}, {"type": "text", "text": "x"}],
    ],
    ids=range(3),
)
def test_reasoning_goes_into_the_templates_own_channel(marked, content):
    channels = template("{% if m.thinking %}analysis {{ m.thinking }} {% endif %}final {{ m.content }}")
    assert marked(turns("q", content), channels) == ["<s>u:final q</s><s>a:[analysis hm final x</s>]"]


@pytest.mark.parametrize("truncate", [False, True])
@pytest.mark.parametrize("key", ["content", "reasoning_content"])
def test_a_long_row_is_tokenized_only_as_far_as_it_is_needed(key, truncate):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = template(THOUGHT + "{{ m.content }}")
    example = Example("", turns("q", {"role": "assistant", "content": "x"} | {key: "word " * 200_000}))
    [((ids, _), cut)] = Marker(tokenizer, False, datetime.now()).mark(example, 20_000, truncate)
    assert cut
    assert 20_000 < len(ids) < 30_000 if truncate else not ids


def test_prompts_raw_text_and_dates(tmp_path):
    path = saved(
        tmp_path, "a.jsonl", lines([{"prompt": turns(*"qxp"), "completion": "y"}, {"messages": turns(*"qxpy")}])
    )
    dated = template(before="{{ strftime_now('%Y') }}")
    assert tokenized(path, chat_template=dated)[0][0] == "2001<s>u:q</s><s>a:x</s><s>u:p</s><s>a:[y</s>]"
    assert tokenized(path, raw=True)[0][1] == "q[\nx]\np[\ny</s>]"


@pytest.mark.parametrize(
    "row", [{"prompt": "a</s><s>b", "completion": "c</s>d"}, {"text": "a</s><s>b c</s>d"}], ids=str
)
def test_special_tokens_that_the_data_spells_stay_text(tmp_path, row):
    ids = token_ids(tmp_path, row)
    assert (ids.count(0), ids.count(1)) == ((2, 2) if "prompt" in row else (0, 1))
    assert token_ids(tmp_path, row, raw=True).count(1) == 3


def token_ids(folder, row, raw=False):
    tokenizer, path = tiny_tokenizer(), saved(folder, "a.jsonl", lines([row]))
    with Spill(folder) as tokens, Spill(folder) as ends:
        data = TokenizedData(open_data(path), (tokens, ends), 300, Lengths(99, 99, cutting=False))
        data.fill(tokenizer, Marker(tokenizer, raw, datetime.now()), lambda amount: None)
        assert raw or "special tokens spelled out" in data.report.notes[0]
        return data[0].ids.tolist()


@pytest.mark.parametrize("text", ["<s>user:a", "a and b</s>\n"])
def test_text_that_has_been_through_a_template_needs_raw(tmp_path, text):
    with pytest.raises(InputError, match=r"begins or ends with the special token.*--raw"):
        tokenized(saved(tmp_path, "a.jsonl", lines([{"text": text}])))


def test_a_spelled_token_gains_no_space_from_sentencepiece():
    pieces = ["<s>", "</s>", "\u2581", "\n", *"<>/sabu:"]
    core = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(prepend_scheme="first"), decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template()
    )
    chat = ChatTemplate(tokenizer)
    ids = chat.special.encode(chat.render(*chat.prepare(turns("a</s> b"), None, False), True))
    assert [pieces[token] for token in ids] == ["<s>", *"u:a</s>\u2581b", "</s>", "<s>", *"a:"]


def test_long_rows_are_cut_only_when_asked(tmp_path):
    pairs = [("a", "b"), ("a", "b" * 9000), ("a" * 50, "b"), ("a", " "), ("", "b"), ("a", "c" * 12)]
    found, data = tokenized(path := saved(tmp_path, "a.csv", table(pairs=pairs)), context=24)
    assert [text.partition("assistant:")[2] for text in found] == ["[b</s>]", "[bbbbb]", "[ccccc]"]
    dropped = {"no answer within 24 tokens": 1, "no answer": 1, "no prompt": 1}
    assert (data.report.truncated, data.report.dropped) == (2, dropped)
    assert data.report.notes[0] == f"2 truncated to 24 tokens. The first is {path}, line 3."
    with pytest.raises(InputError, match=r"line 3: It is longer than the 99 tokens.*--context 99"):
        tokenized(path)
    with pytest.raises(InputError, match=r"nothing to learn from.*completion=NAME"):
        tokenized(saved(tmp_path, "b.jsonl", '{"question": "a", "antwort": "b"}'))


def test_without_a_context_the_longest_row_is_planned_for(tmp_path):
    save_tiny(tmp_path / "model", max_position_embeddings=4096, num_hidden_layers=1)
    data = saved(tmp_path, "a.csv", table(pairs=[("a", "b"), ("a", "b" * 2500)]))
    result = train(tmp_path / "model", data, tmp_path / "out", steps=1)
    assert (result.data.truncated, result.data.learned_tokens, result.plan.workload.context) == (0, 2503, 2520)


def test_text_is_cut_into_windows_and_none_of_it_is_lost(tmp_path):
    assert tokenized(saved(tmp_path, "a.txt", "\r\nabc\r\nefghi\r\n"), 4)[0] == ["[abc\n]", "[\nefg]", "[ghi</s>]"]
    rows = saved(tmp_path, "a.jsonl", lines([{"text": "abcde"}, {"text": "f"}]))
    assert tokenized(rows, 4)[0] == ["[abcd]", "[de</s>]", "[f</s>]"]


def test_held_out_examples_are_never_learned(llama, tmp_path):
    data = saved(tmp_path, "all.csv", table(pairs=[("a", "x"), ("b", "y"), ("c", "z")]))
    held_out = saved(tmp_path, "some.jsonl", lines([{"question": "b", "answer": "y"}]))
    with pytest.warns(UserWarning, match="1 dropped, with a copy in --eval-data.*line 3"):
        examples = snugfit.train(llama, data, eval_data=held_out, preview=9).preview
    assert [example.learned for example in examples] == [["x</s>"], ["z</s>"]]
    with pytest.raises(InputError, match="is the held-out data too"):
        snugfit.train(llama, data, tmp_path / "out", eval_data=data)


def test_the_preview_marks_what_is_learned_and_trains_nothing(cli, llama, tmp_path):
    data = saved(tmp_path, "a.jsonl", lines([{"messages": turns("q", "\xe9", "p", "y")}] * 3))
    line = "train", llama, "--data", data, "-o", tmp_path / "out", "--preview", 2
    assert cli(*line).out.count("assistant:[[\xe9</s>]]<s>user:p</s><s>assistant:[[y</s>]]") == 2
    text = "<s>user:q</s><s>assistant:\xe9</s><s>user:p</s><s>assistant:y</s>"
    found = [*map(json.loads, cli(*line, "--json").out.splitlines())]
    assert found == [{"text": text, "learned": ["\xe9</s>", "y</s>"]}] * 2
    assert not (tmp_path / "out").exists()
    assert "--output" in cli("train", llama, "--data", data).err


@pytest.mark.parametrize("task", ["lora", "full"])
def test_a_tuned_base_model_stops_at_its_end_of_turn(llama, own, pairs, tmp_path, task):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens([AddedToken("<end>", special=True)], special_tokens=True)
    tokenizer.chat_template, end = template(close="<end>"), tokenizer.convert_tokens_to_ids("<end>")
    tokenizer.save_pretrained(base := own(llama))
    tuned = train(base, pairs, tmp_path / "out", task=task, steps=1).path
    model = snugfit.load(base, adapter=tuned) if task == "lora" else snugfit.load(tuned)
    assert end in model.generation_config.eos_token_id
    exported = snugfit.export(base, tmp_path / "merged", "hf", adapter=tuned).path if task == "lora" else tuned
    assert end in GenerationConfig.from_pretrained(exported).eos_token_id
