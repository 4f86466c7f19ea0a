"""Which files of a folder or a Hub dataset are learned."""

import pytest
from test_data import lines

from snugfit import InputError
from snugfit.data.locate import open_data
from snugfit.data.splits import choose_files

NOTES = ["README.md", "LICENSE.txt", "CHANGELOG.md", "config.json", ".hidden.jsonl", "__MACOSX/a.jsonl"]


@pytest.mark.filterwarnings("ignore:Only the train split")
@pytest.mark.parametrize("own_folder", [False, True])
@pytest.mark.parametrize(
    ("learned", "others"),
    [
        (
            ["data/train-00000-of-00001.parquet"],
            ["data/test-00000-of-00001.parquet", "data/extra-00000-of-00001.parquet"],
        ),
        (["train.parquet"], ["train.jsonl"]),
        (["data.jsonl"], ["evaluation.jsonl", "testing.jsonl", "held-out.jsonl"]),
        (["train/a.jsonl"], ["test/train_1.jsonl"]),
        (["train.jsonl"], ["all.jsonl", "val.jsonl"]),
        (["contest.jsonl", "latest.jsonl"], ["my thoughts.md", "sources.txt"]),
        (["a.txt", "b.txt"], ["notes.txt"]),
        (["trainset.jsonl"], ["testset.jsonl", "devset.jsonl"]),
        (["trainData.jsonl"], ["testData.jsonl", "qaTest.jsonl", "heldOut.jsonl"]),
        (["train/chosen.jsonl"], ["train/rejected.jsonl"]),
        (["a.txt", "lecture notes.txt", "license_faq.txt"], ["MIT-LICENSE.txt", "CODE_OF_CONDUCT.md", "my notes.md"]),
        (["DevOps.jsonl", "license_questions.jsonl", "state.json"], ["x/state.json", "x/dataset_info.json"]),
    ],
    ids=range(12),
)
def test_held_out_files_copies_and_notes_are_not_learned(learned, others, own_folder):
    assert choose_files("d", sorted(learned + others + NOTES), None, [], ["train"], own_folder) == learned


def test_a_model_inside_the_folder_is_not_data(tmp_path):
    (tmp_path / "a.txt").write_text("Once")
    (tmp_path / "model").mkdir()
    for name in ("tokenizer_config.json", "vocab.json"):
        (tmp_path / "model" / name).write_text('{"a": 1}')
    assert [example.text for example in open_data(tmp_path)] == ["Once"]


def test_only_an_own_folder_may_mix_formats():
    files = ["a.csv", "b.jsonl", "c.jsonl"]
    assert [choose_files("d", files, None, [], ["train"], mixed) for mixed in (True, False)] == [files, files[1:]]


def test_a_cards_patterns_stop_at_a_slash():
    files = ["a.jsonl", "heldout/a.jsonl", "more/deep/train.jsonl", "more/test.jsonl"]
    configs = [{"config_name": "main", "data_files": "*.jsonl"}, {"config_name": "more", "data_dir": "more"}]
    configs.append({"config_name": "all", "data_files": [{"split": "x", "path": ["**/[a-c].jsonl"]}]})
    for tags, expected in ((["main"], files[:1]), (["more"], files[2:3]), (["all", "x"], files[:2])):
        assert choose_files("d", files, configs, tags, ["train"], mixed=False) == expected
    for tags, message in (([], "the configs main, more, all"), (["main", "dev"], "the splits train")):
        with pytest.raises(InputError, match=message):
            choose_files("d", files, configs, tags, ["train"], mixed=False)


def test_a_local_copy_of_a_dataset_has_its_splits(tmp_path):
    for name in ("learn", "judge"):
        (tmp_path / f"{name}.jsonl").write_text(lines([{"text": name}]))
    splits = "  - {split: train, path: learn.*}\n  - {split: test, path: judge.*}"
    (tmp_path / "README.md").write_text(f"---\nconfigs:\n- config_name: default\n  data_files:\n{splits}\n---\n")
    with pytest.warns(UserWarning, match="Only the .* split"):
        found = open_data(tmp_path), open_data(tmp_path, splits=("validation", "test")), open_data(f"{tmp_path}:test")
    assert [[example.text for example in data] for data in found] == [["learn"], ["judge"], ["judge"]]
    with pytest.raises(InputError, match=r"Cannot read absent/a\.jsonl"):
        open_data("absent/a.jsonl")
