"""Data as people have it, and the examples that it becomes."""

import csv
import gzip
import io
import json

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from snugfit import InputError
from snugfit.data import records
from snugfit.data.examples import DataOptions
from snugfit.data.locate import open_data
from snugfit.spec.sizes import MIB
from snugfit.system.host import resident_bytes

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


def messages(path, columns=None, **options):
    return [example.messages for example in open_data(path, DataOptions(columns, **options))]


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
    "fenced.csv": f"```csv\n{table()}```\n",
    "described.csv": "Question, answer pairs\n" + table(";"),
    "joined.csv": table(pairs=PAIRS[:1]) + "\ufeff" + table(pairs=PAIRS[1:]),
    "tabs.tsv": table("\t"),
    "sourced.csv": "Source:,survey\nExported: 2020,by Ann\n" + table(),
    "headed.csv": "Report,\nBy Ann,\nYear,2020\n,\n" + table(),
    "lines.txt": lines(ROWS),
    "commas.txt": table(),
    "turns.csv": table(pairs=[(json.dumps([a]), json.dumps([b])) for a, b in EXPECTED]),
    "repeated.jsonl": lines({"prompt": each[0]["content"], "completion": each} for each in EXPECTED),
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


@pytest.mark.parametrize("text", ["Input\nOutput\n", "Some words\n\nquestion, answer\nmore\n", "[[Link]] text\n"])
def test_prose_is_not_taken_for_rows(tmp_path, text):
    assert [file.kind for file in open_data(saved(tmp_path, "a.txt", text)).files()] == ["text"]


def test_a_cell_of_other_json_stays_text(tmp_path):
    answer = '{"name": "Ann", "role": "user"}'
    assert messages(saved(tmp_path, "a.csv", table(pairs=[("Who?", answer)])))[0][1]["content"] == answer


def test_other_columns_are_mapped(tmp_path):
    path = saved(tmp_path, "a.csv", table(header=("Frage", "Antwort")))
    assert messages(path, "prompt=frage, answer=Antwort") == EXPECTED
    assert [example.text for example in open_data(path, DataOptions({"text": "Antwort"}))] == [
        answer for _, answer in PAIRS
    ]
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
        ("a.jsonl", lines([{"messages": [{"from": "function_call", "value": "rain()"}]}]), "where a tool call"),
        ("a.json", json.dumps(EXPECTED[0]), "is a single message"),
        ("a.xlsx", b"PK\x03\x04", "a workbook"),
        ("a.csv", table(pairs=[map(repr, EXPECTED[:2])]), "as Python prints them"),
        ("a.csv", "prompt,completion,functions\nq,a,sum\n", "--columns tools= skips.*'sum'"),
    ],
    ids=range(23),
)
def test_bad_files_are_explained(tmp_path, name, data, message):
    with pytest.raises(InputError, match=message):
        messages(saved(tmp_path, name, data))


@pytest.mark.parametrize(
    ("text", "prompts"),
    [
        ("prompt,topic\nmouse?,hardware\nstdin?,input\npipe?,shell\n", ["mouse?", "stdin?", "pipe?"]),
        ("prompt,topic\na,b\nquestion,answer\nc,d\n", ["a", "question", "c"]),
        ("prompt\na\ntext\nPrompt\n", ["a", "text", "Prompt"]),
        ("Frage,Antwort\na,b\nquestion,answer\nc,d\n", None),
        ("Frage\na\ntext\nb\n", None),
        ("Frage,Antwort\nWas ist das?,x\n\nquestion,answer\nfoo,bar", None),
        ("English,\nhouse,\ninput,output\nfoo,bar", None),
    ],
)
def test_a_header_is_never_taken_from_a_later_row(tmp_path, text, prompts):
    if prompts is None:
        with pytest.raises(InputError, match="no header"):
            messages(saved(tmp_path, "a.csv", text))
    else:
        assert [each[0]["content"] for each in messages(saved(tmp_path, "a.csv", text))] == prompts


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1250", "Je \u010dtvrt na t\u0159i, d\u011bkuji, \u017ee jsi p\u0159i\u0161el ve\u010der."),
        ("cp1251", "\u041a\u0430\u043a \u0434\u0435\u043b\u0430 \u0441\u0435\u0433\u043e\u0434\u043d\u044f?"),
        ("gb18030", "\u4f60\u597d\u5417\uff0c\u6211\u5f88\u597d\uff0c\u8c22\u8c22"),
        ("cp1252", "Wie gro\xdf ist M\xfcnchen? \u201cSch\xf6n\u201d"),
    ],
)
def test_another_encoding_is_detected_and_named_however_late_it_shows(tmp_path, encoding, text):
    path = saved(tmp_path, "a.csv", table(pairs=[("a" * 1000, "b")] * 600 + [(text, "b")]).encode(encoding))
    with pytest.warns(UserWarning, match=f"read as {encoding}"):
        assert messages(path)[-1][0]["content"] == text


@pytest.mark.filterwarnings("error")
def test_a_given_encoding_overrules_detection(tmp_path):
    path = saved(tmp_path, "a.csv", table().encode("mac_roman"))
    assert messages(path, encoding="mac_roman") == EXPECTED
    for encoding, message in (
        ("utf-8", "line 2, is not valid utf-8"),
        ("klingon", "not an encoding"),
        ("hex", "not an"),
    ):
        with pytest.raises(InputError, match=message):
            messages(path, encoding=encoding)


def test_a_gzip_bomb_is_refused_as_it_unpacks(tmp_path):
    bomb = gzip.compress(b'{"text": "a"}\n' * 2**20) * 4000  # 55 GiB
    with pytest.raises(InputError, match="gzip bomb"):
        open_data(saved(tmp_path, "a.jsonl.gz", bomb))


def test_parquet_reads_only_the_columns_and_pages_that_it_must(tmp_path):
    limit = resident_bytes() + 200 * MIB
    rows = [row | {"image": b"a" * 30 * MIB + bytes([index])} for index, row in enumerate(ROWS)]
    assert messages(saved(tmp_path, "images.parquet", parquet(rows)), limit_bytes=limit) == EXPECTED
    one_long = saved(tmp_path, "long.parquet", parquet([*ROWS * 3000, {"prompt": "a" * 60 * MIB, "completion": "b"}]))
    with pytest.raises(InputError, match=r"pages of 60.* Raise --memory"):
        messages(one_long, limit_bytes=resident_bytes() + 200 * MIB)
    with pytest.raises(InputError, match="row 9,001, is longer than"):
        messages(one_long)


def test_a_large_parquet_column_in_small_pages_is_read(tmp_path):
    rows = [{"prompt": f"{index:01000}", "completion": "b"} for index in range(20_000)]
    path = saved(tmp_path, "a.parquet", parquet(rows))
    assert len(messages(path, limit_bytes=resident_bytes() + 40 * MIB)) == len(rows)


CALL = {"name": "forecast", "arguments": {"town": "Bergen"}}
TOOL = {"name": "forecast", "parameters": {"type": "object", "properties": {"town": {"type": "string"}}}}
OTHER_TOOL = {"name": "add", "parameters": {"type": "object", "properties": {"n": {"type": "number"}}}}


def with_call(message, tools=(TOOL,), result="tool"):
    turns = [{"role": "user", "content": "Wet?"}, message, {"role": result, "content": "drizzle"}]
    return {"messages": turns, "tools": [{"type": "function", "function": tool} for tool in tools]}


def calling(function):
    return {"role": "assistant", "content": None, "tool_calls": [{"type": "function", "function": function}]}


OTHER_ROW = with_call(calling({"name": "add", "arguments": {"n": 1}}), [OTHER_TOOL])
CALL_FORMS = {
    "object.jsonl": lines([with_call(calling(CALL))]),
    "string.jsonl": lines([with_call(calling(CALL | {"arguments": json.dumps(CALL["arguments"])}))]),
    "flat.jsonl": lines([with_call({"role": "assistant", "tool_calls": json.dumps([CALL])})]),
    "legacy.jsonl": lines([with_call({"role": "assistant", "function_call": CALL}, result="function")]),
    "factory.jsonl": lines(
        [
            with_call({"from": "function_call", "value": json.dumps(CALL)}, result="observation")
            | {"tools": json.dumps([TOOL])}
        ]
    ),
    "padded.parquet": parquet([with_call(calling(CALL)), OTHER_ROW]),
    "padded.jsonl": lines(pyarrow.Table.from_pylist([with_call(calling(CALL)), OTHER_ROW]).to_pylist()),
}


@pytest.mark.parametrize("name", CALL_FORMS)
def test_every_form_of_a_tool_call_gives_the_same_example(tmp_path, name):
    example = next(iter(open_data(saved(tmp_path, name, CALL_FORMS[name]))))
    assert example.tools == [{"type": "function", "function": TOOL}]
    assert example.messages[1:] == [
        {"role": "assistant", "content": "", "tool_calls": [{"id": "call00001", "type": "function", "function": CALL}]},
        {"role": "tool", "content": "drizzle", "tool_call_id": "call00001", "name": "forecast"},
    ]


@pytest.mark.parametrize(
    ("row", "message", "columns", "answer"),
    [
        (
            {"prompt": "a", "chosen": "b", "rejected": "c"},
            "preference data.*chosen, rejected",
            "completion=chosen",
            "b",
        ),
        ({"messages": EXPECTED[1], "rejected_response": "5"}, "preference data", "messages=messages", "4"),
        ({"prompt": "a", "completion": "b", "label": False}, "label = False.*KTO", "verdict=", "b"),
        ({"instruction": "a", "output": "b", "kto_tag": "false"}, "kto_tag = false", None, None),
        (
            {"problem": "a", "solution": "So 4.", "answer": "4"},
            "column solution.*unread",
            "completion=solution",
            "So 4.",
        ),
        ({"text": "Fine.", "label": "good"}, "column label.*prompt=text", "prompt=text,completion=label", "good"),
        ({"text": "Long.", "summary": "L."}, "column summary", "prompt=text,completion=summary", "L."),
        ({"question": "a", "best_answer": "b"}, "column best_answer", "completion=best_answer", "b"),
        (
            {"messages": EXPECTED[1], "response": "Five."},
            "column response.*messages=messages",
            "messages=messages",
            "4",
        ),
    ],
    ids=range(9),
)
def test_answers_are_never_passed_over_and_rejected_ones_never_learned(tmp_path, row, message, columns, answer):
    path = saved(tmp_path, "a.jsonl", lines([row]))
    with pytest.raises(InputError, match=message):
        messages(path, learning=True)
    if columns:
        assert messages(path, columns, learning=True)[0][-1]["content"] == answer


def test_columns_that_hide_nothing_pass(tmp_path):
    rows = [
        {"messages": EXPECTED[1][:1], "response": "4"},
        {"prompt": "2,2", "completion": "4", "label": True, "answer_id": 7, "output_tokens": 1, "final_answer": "4"},
    ]
    assert messages(saved(tmp_path, "a.jsonl", lines(rows)), learning=True) == [EXPECTED[1]] * 2


@given(st.sampled_from(["a.jsonl", "a.json", "a.csv", "a.tsv", "a.jsonl.gz"]), st.data())
def test_a_mangled_row_is_refused_by_name_or_leaves_the_others_as_they_were(tmp_path_factory, name, data):
    pairs = [(f"Question {index}", f"Answer {index}") for index in range(5)]
    rows = [{"prompt": asked, "completion": answer} for asked, answer in pairs]
    texts = {"a.json": json.dumps(rows), "a.csv": table(pairs=pairs), "a.tsv": table("\t", pairs=pairs)}
    whole = texts.get(name, lines(rows)).encode()
    start = data.draw(st.integers(whole.index(b"Question 2"), whole.index(b"Answer 2")))
    added = data.draw(
        st.binary(max_size=4) | st.sampled_from([b"null", b"[", b"{}", b'"', b"\n", b"1e999", b"\\ud800"])
    )
    whole = whole[:start] + added + whole[start + data.draw(st.integers(0, 8)) :]
    path = saved(tmp_path_factory.mktemp("mangled"), name, gzip.compress(whole) if name.endswith("gz") else whole)
    try:
        found = [tuple(message["content"] for message in each) for each in messages(path)]
    except InputError as error:
        assert str(path) in str(error)  # noqa: PT017
    else:
        assert (found[:2], found[-2:]) == (pairs[:2], pairs[-2:])


@given(st.sampled_from(["a.parquet", "a.jsonl.gz"]), st.data())
def test_a_mangled_packed_file_is_refused_by_name_or_gives_the_same_examples(tmp_path_factory, name, data):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), packed := io.BytesIO(), write_page_checksum=True)
    whole = packed.getvalue() if name == "a.parquet" else gzip.compress(lines(ROWS).encode(), mtime=0)
    start = data.draw(st.integers(2, len(whole)))
    whole = whole[:start] + data.draw(st.binary(max_size=4)) + whole[start + data.draw(st.integers(5, 9)) :]
    path = saved(tmp_path_factory.mktemp("mangled"), name, whole)
    try:
        assert messages(path) == EXPECTED
    except InputError as error:
        assert str(path) in str(error)  # noqa: PT017
