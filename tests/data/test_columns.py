"""Columns that would be misread in silence are refused, and `--columns` is the way past."""

import pytest
from test_data import lines, messages, parquet, saved

from snugfit import InputError
from snugfit.data.examples import DataOptions
from snugfit.data.locate import open_data

TURNS = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "So."}]


def contents(path, columns=None):
    [example] = open_data(path, DataOptions(columns, learning=True))
    return [message["content"] for message in example.messages] or example.text


@pytest.fixture(params=["a.jsonl", "a.parquet"])
def file_of(request, tmp_path):
    return lambda row: saved(tmp_path, request.param, (lines if request.param == "a.jsonl" else parquet)([row]))


@pytest.mark.parametrize(
    ("row", "column", "columns", "expected"),
    [
        ({"instruction": "Sum up", "text": "T", "output": "o"}, "text", "input=text", ["Sum up\n\nT", "o"]),
        ({"instruction": "I", "question": "Q", "output": "o"}, "instruction", "input=instruction", ["Q\n\nI", "o"]),
        ({"instruction": "I", "prompt": "P", "response": "o"}, "instruction", "prompt=prompt", ["P", "o"]),
        ({"query": "Q", "input": "X", "context": "C", "response": "o"}, "context", "prompt=query", ["Q\n\nX", "o"]),
        ({"question": "Q", "passage": "P", "answer": True}, "passage", "input=passage", ["Q\n\nP", "true"]),
        ({"question": "Q", "choices": ["x", "y"], "answer": 1}, "choices", "input=choices", ["Q\n\nx\ny", "1"]),
        ({"messages": TURNS, "context": "C"}, "context", "messages=messages", ["Why?", "So."]),
        ({"prompt": "P", "text": "T"}, "prompt", "prompt=prompt,completion=text", ["P", "T"]),
        ({"question": "Q", "content": "C"}, "question", "text=content", "C"),
        ({"text": "T", "sql": "S", "db": "D"}, "sql", "prompt=text,completion=sql", ["T", "S"]),
        ({"id": 1, "text": "T", "french": "F"}, "french", "prompt=text,completion=french", ["T", "F"]),
        ({"text": "Rome or Bern?", "answer": "Rome"}, "answer", "text=text", "Rome or Bern?"),
        ({"prompt": "P", "output": "o", "tool_calls": [{"name": "f"}]}, "tool_calls", "completion=output", ["P", "o"]),
    ],
    ids=range(13),
)
def test_an_unread_column_is_refused_with_a_way_past(file_of, row, column, columns, expected):
    with pytest.raises(InputError, match=f"the column {column},.*--columns {columns}"):
        contents(path := file_of(row))
    assert contents(path, columns) == expected


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"instruction": "I", "input": "X", "output": "o", "text": "### I\n### X\n### o"}, ["I\n\nX", "o"]),
        ({"messages": TURNS, "prompt": "why? ", "prompt_id": "7", "user": "ann"}, ["Why?", "So."]),
        ({"query": "Q", "response": "o", "original_question": "R", "category": "c", "tool_calls": 0}, ["Q", "o"]),
        ({"text": "T", "id": 1, "url": "u", "title": "t", "dump": "d", "timestamp": "s"}, "T"),
        ({"text": "T", "meta": {"set": "web"}}, "T"),
        ({"content": "T", "hexsha": "f0", "ext": "py"}, "T"),
    ],
    ids=range(6),
)
def test_repeats_and_metadata_pass(file_of, row, expected):
    assert contents(file_of(row)) == expected


def test_a_prompt_is_checked_for_generation_but_not_for_calibration(file_of):
    [example] = open_data(file_of({"question": "Q", "passage": "P"}))
    with pytest.raises(InputError, match="the column passage"):
        example.prompt()


@pytest.mark.parametrize("verdict", [{"label": "Rejected"}, {"label": "bad"}, {"is_correct": 0}, {"labels": [False]}])
def test_a_bad_answer_is_refused_even_if_its_column_is_named(file_of, verdict):
    path = file_of({"prompt": "P", "completion": "o"} | verdict)
    with pytest.raises(InputError, match=r"answer to avoid.*completion=completion,verdict="):
        contents(path, "completion=completion")
    assert contents(path, "verdict=") == ["P", "o"]


def test_a_label_of_0_is_a_class_once_the_answers_are_named(tmp_path):
    with pytest.raises(InputError, match="label = 0"):
        contents(path := saved(tmp_path, "a.csv", "question,answer,label\nq,a,0\n"))
    assert contents(path, "prompt=question,completion=answer") == ["q", "a"]


@pytest.mark.parametrize("mark", [{"loss_mask": 0}, {"training": False}, {"weight": "0"}, {"masked": True}], ids=str)
def test_a_masked_turn_is_not_learned(file_of, mark):
    [example] = open_data(file_of({"messages": [TURNS[0] | dict.fromkeys(mark), TURNS[1] | mark, *TURNS]}))
    assert example.answers == [3]


@pytest.mark.parametrize("row", [{"prompt": TURNS[:1], "completion": TURNS[1:]}, {"messages": TURNS}], ids=range(2))
def test_named_reasoning_joins_the_last_answer(file_of, row):
    [found] = messages(file_of(row | {"r": "Hm."}), "reasoning=r", learning=True)
    assert found == [TURNS[0], TURNS[1] | {"reasoning_content": "Hm."}]


def test_a_named_column_is_never_dropped(file_of):
    with pytest.raises(InputError, match="no place for the column c "):
        contents(file_of({"messages": TURNS, "c": "More."}), "messages=messages,input=c")
