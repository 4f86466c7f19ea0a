"""No fault may lose finished work, or leave something that later loads wrongly."""

import json
import random
import shutil
from types import SimpleNamespace
from unittest import mock

import pytest
from checks import contents
from faults import Child, mount_disk, mount_read_only, own_mounts, run, run_until
from tiny import save_tiny

TRAINING = "--steps", 4, "--batch", 2, "--save-every", 1, "--lr", 0.01, "--device", "cpu", "--dp", 1, "--tp", 1
VARYING = ("metrics.jsonl", "training.json", ".lock")  # they hold speeds and dates


@pytest.fixture(scope="module")
def commands(tmp_path_factory, pairs):
    """Each without its output."""
    save_tiny(model := tmp_path_factory.mktemp("small"), num_hidden_layers=2)
    return {
        "quantize": ("quantize", model, "--device", "cpu"),
        "lora": ("train", model, "--data", pairs, "--dropout", 0.1, *TRAINING),
        "full": ("train", model, "--data", pairs, "--task", "full", *TRAINING),
        "hf": ("export", model, "--format", "hf"),
        "gguf": ("export", model, "--format", "gguf", "--bits", 8),
        "compressed-tensors": ("export", model, "--format", "compressed-tensors"),
    }


def result_in(output):
    if output.is_file():
        return output.read_bytes()
    found = {name: data for name, data in contents(output).items() if name not in VARYING}
    if (output / "metrics.jsonl").exists():
        found["losses"] = [json.loads(line)["loss"] for line in (output / "metrics.jsonl").read_text().splitlines()]
    return found


def check_what_loads(output, expected):
    """The output is absent, or lacks the file that makes it load, or has the weights of an unbroken run."""
    if not isinstance(expected, dict) or "losses" not in expected:
        assert not output.exists() or result_in(output) == expected
    elif (output / "config.json").exists() or (output / "adapter_config.json").exists():
        weights = [name for name in expected if name.endswith(".safetensors") and "/" not in name]
        assert all((output / name).read_bytes() == expected[name] for name in weights)


def work_in(folder):
    """How many files, parts or steps are finished."""
    steps = [int(path.name[5:]) for path in folder.glob("out/checkpoints/step-*")]
    notes = [
        len(json.loads(path.read_text()).get("checksums", [0])) for path in folder.glob(".out.partial/finished-*.json")
    ]
    return max(steps, default=sum(notes))


KILLS = {"quantize": 50, "lora": 25, "full": 25, "hf": 15, "gguf": 20, "compressed-tensors": 15}


@pytest.mark.sample(2)
@pytest.mark.parametrize(
    ("name", "kills"),
    [*((name, 3) for name in KILLS), *(pytest.param(*each, marks=pytest.mark.full) for each in KILLS.items())],
)
def test_kills_at_random_moments(commands, tmp_path, name, kills):
    """Moments are drawn from the changes to files, since most of a tiny run's time goes to planning."""
    folder, moments, resumed = tmp_path / "work", random.Random(name), 0
    arguments = *commands[name], "-o", folder / "out"
    unbroken = Child(run_until, arguments, folder).result()
    assert unbroken.code == 0, unbroken.err
    expected = result_in(folder / "out")
    for _ in range(20 * kills):  # a few kills may all come before any work is finished
        if kills <= 0 and resumed:
            break
        kills = max(kills, 1)
        shutil.rmtree(folder)
        while True:
            before, change = work_in(folder), moments.randint(1, unbroken.changes) if kills else None
            ending = Child(run_until, arguments, folder, change, moments.choice([0, moments.random() / 100])).result()
            check_what_loads(folder / "out", expected)
            if not ending.killed:
                break
            kills -= 1
            assert work_in(folder) >= before or ((folder / "out").exists() and "train" not in arguments)
        assert ending.code == 0, ending.err
        assert result_in(folder / "out") == expected
        assert [path.name for path in folder.iterdir()] == ["out"]
        resumed += "Resuming" in ending.err
    assert resumed


def test_a_gguf_export_that_stops_just_before_its_rename_loses_nothing(cli, stored, tmp_path):
    arguments = "export", stored, "--format", "gguf", "-o", tmp_path / "out"
    with mock.patch("snugfit.io.atomic_write.AtomicWrite.commit", side_effect=OSError("stopped")):
        assert cli(*arguments).code == 1
    outcome = cli(*arguments)
    assert (outcome.code, "Resuming after 2 of 2 parts" in outcome.err) == (0, True)


def on_a_disk_that_fills(arguments, folder):
    """The check beforehand is fooled, as it is when another program fills the disk meanwhile."""
    if not own_mounts():
        return None
    endings, output = [], folder / "out"
    mount_disk(folder, 2**26)
    assert run(*arguments, "-o", output).code == 0
    expected, nbytes = result_in(output), 4096
    mount_disk(folder, nbytes)
    refused = run(*arguments, "-o", output)
    with mock.patch.object(shutil, "disk_usage", return_value=SimpleNamespace(free=2**40)):
        while not endings or endings[-1].code:
            before, nbytes = work_in(folder), 2 * nbytes
            mount_disk(folder, nbytes, again=True)
            endings.append(run(*arguments, "-o", output))
            check_what_loads(output, expected)
            assert work_in(folder) >= before or not endings[-1].code
            assert nbytes < 2**26, endings[-1].err
    assert result_in(output) == expected
    return [refused, *endings[:-1]]


@pytest.mark.sample(3)
@pytest.mark.parametrize("name", ["quantize", "full", "hf", "gguf"])
def test_a_full_disk(commands, tmp_path, name):
    (tmp_path / "disk").mkdir()
    if (endings := Child(on_a_disk_that_fills, commands[name], tmp_path / "disk").result()) is None:
        pytest.skip("needs a mount namespace")
    assert len(endings) > 4
    for ending in endings:
        assert ending.code == 1
        assert str(tmp_path / "disk") in ending.err
        assert "No space left" in ending.err or " free" in ending.err
        assert "--verbose" not in ending.err


def with_a_read_only(cache, *commands):
    if not own_mounts():
        return None
    mount_read_only(cache)
    return [run(*arguments) for arguments in commands]


def test_a_read_only_cache(commands, cache, tmp_path):
    model = commands["quantize"][1]
    answer = "run", model, "--prompt", "hi", "--temperature", 0, "--max-new-tokens", 8, "--json", "--bits"
    before = Child(run, *answer, 4).result()
    for probe in cache.glob("speeds-*"):
        probe.unlink()
    kept, others = contents(cache), [(*commands["quantize"], "-o", tmp_path / "out"), ("cache", "list")]
    endings = Child(with_a_read_only, cache, (*answer, 4), *others, (*answer, 8), ("cache", "remove", "--all")).result()
    if endings is None:
        pytest.skip("needs a mount namespace")
    assert [ending.code for ending in endings] == [0, 0, 0, 1, 1]
    assert json.loads(endings[0].out)["token_ids"] == json.loads(before.out)["token_ids"]
    assert all("Read-only file system" in ending.err for ending in endings[3:])
    assert "SNUGFIT_CACHE" in endings[3].err
    assert contents(cache) == kept


@pytest.mark.parametrize("name", ["quantize", "lora", "hf", "gguf"])
def test_several_processes_on_one_output(commands, tmp_path, name):
    assert Child(run, *commands[name], "-o", alone := tmp_path / "alone" / "out").result().code == 0
    children = [Child(run, *commands[name], "-o", tmp_path / "out") for _ in range(3)]
    endings = [child.result() for child in children]
    assert all(not each.code or (each.code == 2 and "Another process is training" in each.err) for each in endings)
    assert result_in(tmp_path / "out") == result_in(alone)


@pytest.mark.parametrize("name", ["quantize", "lora", "hf", "gguf", "compressed-tensors"])
def test_no_output_replaces_someones_files_or_the_input(cli, commands, tmp_path, name):
    (notes := tmp_path / "mine" / "notes.gguf").parent.mkdir()
    notes.write_text("mine")
    model = commands[name][1]
    (tmp_path / "link").symlink_to(model)
    before = contents(model), contents(notes.parent)
    for output in (notes.parent, notes, notes / "inside", model, model / "model.safetensors", tmp_path / "link"):
        result = cli(*commands[name], "-o", output)
        assert (result.code, str(output.resolve()) in result.err) == (2, True), result.err
    assert (contents(model), contents(notes.parent)) == before


@pytest.mark.sample(2)
@pytest.mark.parametrize("name", ["quantize", "hf", "gguf"])
def test_finished_parts_that_were_damaged_meanwhile_are_done_again(commands, tmp_path, name):
    folder = tmp_path / "work"
    arguments = *commands[name], "-o", folder / "out"
    changes, expected = Child(run_until, arguments, folder).result().changes, result_in(folder / "out")
    shutil.rmtree(folder)
    for change in range(4, changes, 3):
        if work_in(folder) < 2:
            assert Child(run_until, arguments, folder, change).result().killed
    part = min(path for path in folder.glob(".out.partial/model/*") if path.suffix in (".gguf", ".safetensors"))
    data = bytearray(part.read_bytes())
    data[len(data) // 8] ^= 1
    part.write_bytes(data)
    assert Child(run, *arguments).result().code == 0
    assert result_in(folder / "out") == expected
