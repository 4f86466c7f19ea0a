"""Data as people have it, and the tokens that it becomes."""

import csv
import gzip
import io
import json
from contextlib import ExitStack
from datetime import datetime

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny import VOCAB, tiny_tokenizer

from snugfit import InputError
from snugfit.files import records
from snugfit.files.spill import Spill
from snugfit.hf import datasets
from snugfit.hf.answers import Marker
from snugfit.hf.datasets import open_data
from snugfit.training.tokens import TokenizedData

PAIRS = [("Café; or tea?", 'Say "tea", then\ngo.'), ("2,2", "4"), ("a\tb", "naïve")]
EXPECTED = [[{"role": "user", "content": a}, {"role": "assistant", "content": b}] for a, b in PAIRS]
ROWS = [{"prompt": asked, "completion": answer} for asked, answer in PAIRS]


def lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def table(delimiter=",", header=("prompt", "completion"), pairs=PAIRS):
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows([header, *pairs])
    return text.getvalue()


def parquet(rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), data := io.BytesIO())
    return data.getvalue()


def saved(folder, name, data):
    (folder / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return folder / name


def messages(path, columns=None):
    return [example.messages for example in open_data(path, columns)]


FORMS = {
    "marked.jsonl": b"\xef\xbb\xbf" + lines(ROWS).replace("}\n", "}\r\n\r\n").encode(),
    "wide.JSONL": lines({"Question ": a, "ANSWER": b} for a, b in PAIRS).encode("utf-16"),
    "windows": lines(ROWS).encode("cp1252"),
    "zipped.jsonl.gz": gzip.compress(lines(ROWS).encode()),
    "list.json": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"data": ROWS}),
    "printed.json": "\n".join(json.dumps(row, indent=1) for row in ROWS),
    "messages.jsonl": lines({"messages": each, "prompt": "ignored"} for each in EXPECTED),
    "lists.jsonl": lines(EXPECTED),
    "sharegpt.json": json.dumps(
        [{"conversations": [{"from": "human", "value": a}, {"from": "GPT", "value": b}]} for a, b in PAIRS]
    ),
    "alpaca.jsonl": lines({"instruction": a, "input": "", "output": b, "text": "ignored"} for a, b in PAIRS),
    "number.jsonl": lines(ROWS).replace('"4"', "4"),
    "plain.csv": table(),
    "excel.csv": b"\xef\xbb\xbf"
    + ("sep=;\r\nMy data;\r\n;\r\n" + table(";", (" Prompt", "COMPLETION")) + ";\r\n").encode(),
    "titled.csv": "Text\n\n" + table(),
    "described.csv": "Question, answer pairs\n" + table(";"),
    "joined.csv": table(pairs=PAIRS[:1]) + "\ufeff" + table(pairs=PAIRS[1:]),
    "tabs.tsv": table("\t"),
    "unicode.txt": table("\t").encode("utf-16"),
    "cells.csv": table(header=("id", "messages"), pairs=[(1, json.dumps(each)) for each in EXPECTED]),
    "rows.parquet": parquet(ROWS),
    "nested": parquet([{"messages": each} for each in EXPECTED]),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_examples(tmp_path, name):
    assert messages(saved(tmp_path, name, FORMS[name])) == EXPECTED


@given(
    st.lists(
        st.tuples(*[st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff")).filter(str.strip)] * 2),
        min_size=1,
    ),
    st.integers(5, 200),
)
def test_any_text_comes_back_as_it_was(tmp_path_factory, pairs, piece):
    folder, rows = tmp_path_factory.mktemp("any"), [{"prompt": a, "completion": b} for a, b in pairs]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(records, "SCAN_CHARS", piece)
        for name, data in (("a.jsonl", lines(rows)), ("a.json", json.dumps(rows)), ("a.csv", table(";", pairs=pairs))):
            assert [(a["content"], b["content"]) for a, b in messages(saved(folder, name, data))] == pairs


def test_other_columns_are_mapped(tmp_path):
    path = saved(tmp_path, "a.csv", table(header=("Frage", "Antwort")))
    assert messages(path, "prompt=frage, answer=Antwort") == EXPECTED
    assert [example.text for example in open_data(path, {"text": "Antwort"})] == [answer for _, answer in PAIRS]
    quoted = saved(tmp_path, "a.tsv", 'prompt\tcompletion\n"Hi" he said\tYes\n')
    assert messages(quoted)[0][0]["content"] == '"Hi" he said'
    assert len(messages(saved(tmp_path, "b.tsv", 'prompt\tcompletion\n"open\ta\nb\tc\nsize 5"\td\n'))) == 3
    alpaca = saved(tmp_path, "a.jsonl", lines([{"system": "s", "instruction": "i", "input": "x", "output": "o"}]))
    assert [message["content"] for message in messages(alpaca)[0]] == ["s", "i\n\nx", "o"]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.jsonl", lines(ROWS) + '\n{"prompt": "b"', "a.jsonl, line 5 is not valid JSON"),
        ("a.jsonl", '{"frage": "a"}', "line 1 has the columns frage.*--columns"),
        ("a.jsonl", '{"messages": [{"role": "user"}]}', "without a role and a content"),
        ("a.jsonl", '{"messages": [{"role": "cat", "content": ""}]}', "from 'cat'"),
        ("a.jsonl", '{"prompt": "a", "completion": {"b": 1}}', "where text should be"),
        ("a.jsonl", '{"text": "é"}\n'.encode() + b'{"text": "\xe9"}', "line 2, is not valid utf-8"),
        ("a.json", '[\n"a",\n 5]', "line 3, item 2 holds no prompt"),
        ("a.json", '[\n"a",\n{"text" 1}' + " " * 40, "line 3 is not valid JSON: Expecting ':'"),
        ("a.json", json.dumps(ROWS)[:-1], "ends early"),
        ("a.json", '[\n"a"]\n["b"]', "more data follows"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.json", '["' + "a" * 2**22 + '"]', "longer than"),
        ("a.jsonl", '"' + "a" * 2**21 + '"', "longer than"),
        ("a.csv", "prompt,completion\na,b\nc,d,e\n", "line 3, has 3 cells"),
        ("a.csv", 'prompt,completion\na,b\n"c,d\ne,f\n', "line 3, has a quote"),
        ("a.csv", "frage,antwort\na,b\n", "no header.*frage,antwort"),
        ("a.csv", "prompt,Prompt\na,b\n", "two columns named prompt"),
        ("a.parquet", parquet(ROWS)[:-20], "cannot be read as Parquet"),
        ("a.csv", b"prompt,completion\n\xe4\xe5\xeb\xe0,\xf5\xee\xf0\xee\xf8\xee", "line 2, is not valid utf-8"),
        ("a.json", json.dumps(EXPECTED[0]), "is a single message"),
        ("a.xlsx", b"PK\x03\x04", "a workbook"),
    ],
    ids=range(21),
)
def test_bad_files_are_explained(tmp_path, name, data, message):
    with pytest.raises(InputError, match=message):
        messages(saved(tmp_path, name, data))


def tokenized(path, context=64, raw=False, **changes):
    """Each example as text, with what is learned in brackets; and the report."""
    tokenizer = tiny_tokenizer()
    for name, value in changes.items():
        setattr(tokenizer, name, value)
    with ExitStack() as stack:
        data = TokenizedData("data", [stack.enter_context(Spill(path.parent)) for _ in range(2)], VOCAB, context)
        data.fill(open_data(path), tokenizer, Marker(tokenizer, raw, datetime(2001, 2, 3)), lambda amount: None)
        marked = [
            "".join(
                f"[{tokenizer.decode(t)}]" if on else tokenizer.decode(t)
                for t, on in zip(each.ids, each.learned, strict=True)
            )
            for each in map(data.__getitem__, range(len(data)))
        ]
    return [text.replace("][", "") for text in marked], data.report


def test_only_answers_are_learned(tmp_path):
    turns = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "abab", strict=True)]
    path = saved(tmp_path, "a.jsonl", lines([{"messages": turns}, {"prompt": turns[:3], "completion": turns[3:]}]))
    first, second = "<s>user:a</s><s>assistant:", "<s>user:a</s><s>assistant:[b</s>]"
    assert tokenized(path)[0] == [f"{first}[b</s>]{second}", f"{first}b</s>{second}"]
    assert tokenized(path, raw=True)[0][0] == "a[\nb]\na[\nb</s>]"
    # As Qwen3's does, this one writes the last turn in a way of its own.
    rewriting = "{% for m in messages %}<s>{{ m.role }}:{{ '!' if loop.last and m.role != 'user' }}{{ m.content }}</s> "
    rewriting += "{% endfor %}{{ '<s>assistant:' if add_generation_prompt }}"
    assert (
        tokenized(path, chat_template=rewriting)[0][0]
        == "<s>user:a</s> <s>assistant:[b</s>] <s>user:a</s> <s>assistant:[!b</s>]"
    )


def test_a_template_that_dates_and_moves_the_system_message(tmp_path):
    turns = [{"role": role, "content": text} for role, text in (("system", "s"), ("user", "4?"), ("assistant", "4"))]
    template = "{{ strftime_now('%Y') }}{% for m in messages[1:] %}{% if m.role == 'user' %}<s>"
    template += (
        "{{ messages[0].content if loop.last }}{{ m.content }}:{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
    )
    assert tokenized(saved(tmp_path, "a.jsonl", lines([{"messages": turns}])), chat_template=template)[0] == [
        "2001<s>4?:[4</s>]"
    ]


def test_what_is_cut_or_dropped_is_reported(tmp_path):
    pairs = [("a", "b"), ("a", "b" * 9000), ("a" * 50, "b"), ("a", " "), ("", "b"), ("a", "c" * 12)]
    found, report = tokenized(saved(tmp_path, "a.csv", table(pairs=pairs)), context=24)
    assert [text.partition("assistant:")[2] for text in found] == ["[b</s>]", "[bbbbb]", "[ccccc]"]
    assert (report.truncated, report.dropped) == (2, {"no answer within 24 tokens": 1, "no answer": 1, "no prompt": 1})
    assert report.notes[0] == f"2 truncated to 24 tokens. The first is {tmp_path / 'a.csv'}, line 3."
    with pytest.raises(InputError, match=r"nothing to learn from.*completion=NAME"):
        tokenized(saved(tmp_path, "b.jsonl", '{"question": "a", "antwort": "b"}'))


def test_text_is_cut_into_windows_and_none_of_it_is_lost(tmp_path):
    assert tokenized(saved(tmp_path, "a.txt", "\r\nabc\r\nefghi\r\n"), 4)[0] == ["[abc\n]", "[\nefg]", "[ghi</s>]"]
    assert tokenized(saved(tmp_path, "a.jsonl", lines([{"text": "abcde"}, {"text": "f"}])), 4)[0] == [
        "[abcd]",
        "[de</s>]",
        "[f</s>]",
    ]


def test_a_folder_and_a_dataset_on_the_hub(tmp_path, monkeypatch):
    files = {
        "main/train-0.parquet": parquet(ROWS[:1]),
        "main/train-1.parquet": parquet(ROWS[1:]),
        "main/test.csv": table(pairs=PAIRS[:1]),
    }
    for name, data in (files | {"other/train.jsonl": lines(ROWS[2:])}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        saved(tmp_path, name, data)
    listed = lambda *_, **__: [str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*.*")]  # noqa: E731
    monkeypatch.setattr(datasets, "list_repo_files", listed)
    monkeypatch.setattr(datasets, "hf_hub_download", lambda repo, name, **_: tmp_path / name)
    assert messages(tmp_path / "main") == EXPECTED[:1] + EXPECTED
    assert messages("owner/name:test") == EXPECTED[:1]
    card = "configs:\n- config_name: main\n  data_files:\n  - {split: train, path: main/train-*}\n"
    card += "- {config_name: more, data_dir: other}"
    saved(tmp_path, "README.md", f"---\n{card}\n---\n")
    assert (messages("owner/name:main"), messages("owner/name:more:train")) == (EXPECTED, EXPECTED[2:])
    for name, message in (("owner/name", "the configs main, more"), ("owner/name:main:dev", "the splits train")):
        with pytest.raises(InputError, match=message):
            open_data(name)
    with pytest.raises(InputError, match=r"Cannot read absent/a\.jsonl"):
        open_data("absent/a.jsonl")


@given(st.sampled_from(["a.jsonl", "a.json", "a.csv", "a.tsv", "a.txt", "a.parquet", "a.jsonl.gz"]), st.data())
def test_a_mangled_file_gives_examples_or_a_message_that_names_it(tmp_path_factory, name, data):
    path = tmp_path_factory.mktemp("mangled") / name
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), path)
    texts = {"a.json": json.dumps(ROWS), "a.csv": table(), "a.tsv": table("\t")}
    whole = path.read_bytes() if name == "a.parquet" else texts.get(name, lines(ROWS)).encode()
    whole = gzip.compress(whole, mtime=0) if name.endswith("gz") else whole
    start, cut = data.draw(st.integers(0, len(whole))), data.draw(st.integers(0, 8) | st.just(len(whole)))
    added = data.draw(
        st.binary(max_size=4) | st.sampled_from([b"null", b"[", b"{}", b'"', b"\n", b"1e999", b"\\ud800"])
    )
    path.write_bytes(whole[:start] + added + whole[start + cut :])
    try:
        examples = list(open_data(path))
    except InputError as error:
        assert str(path) in str(error)  # noqa: PT017
    else:
        assert all(isinstance(message["content"], str) for example in examples for message in example.messages)
