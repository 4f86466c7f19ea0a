import json
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from checks import command, contents, edit_json, load_with, logits
from safetensors.torch import load_file
from tiny import save_tiny
from transformers import AutoTokenizer

import snugfit
from snugfit import InputError, SnugfitError
from snugfit.formats.stored.model_cache import list_entries
from snugfit.formats.stored.reader import Store
from snugfit.io.atomic_write import partial_folder, partial_lock

BLOCK_FILE = "weights-00001.safetensors"


def test_the_files_are_plain_safetensors(stored):
    manifest = json.loads((stored / "snugfit.json").read_text())
    assert (manifest["format"], manifest["format_version"]) == ("snugfit", 2)
    name = "model.layers.1.mlp.down_proj.weight"
    tensors = load_file(stored / manifest["tensors"][name]["file"])
    assert tensors[f"{name}.codes"].shape == (4, 3, 4, 64)
    assert torch.equal(tensors[f"{name}.scales"], snugfit.load(stored).get_parameter(name).matrix.parts["scales"])


def test_the_tokenizer_and_its_template_come_along(llama, stored):
    assert AutoTokenizer.from_pretrained(stored).chat_template == AutoTokenizer.from_pretrained(llama).chat_template


def test_stock_transformers_fails_loudly(stored):
    script = "import sys, transformers; transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])"
    result = subprocess.run([sys.executable, "-c", script, stored], capture_output=True, text=True, check=False)
    assert "OSError: Error no file named" in result.stderr


def test_a_stored_model_needs_nothing_else(llama, own, tmp_path):
    source = own(llama)
    before = logits(snugfit.load(source, bits=4))
    snugfit.quantize(source, tmp_path / "first")
    shutil.rmtree(source)
    assert torch.equal(logits(snugfit.load((tmp_path / "first").rename(tmp_path / "moved"))), before)


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(("damage", "cause"), [("flip", "checksum"), ("cut", "cut short"), ("delete", "missing")])
def test_damage_is_named(stored, own, damage, cause, streamed):
    path = own(stored) / BLOCK_FILE
    data = path.read_bytes()
    path.write_bytes(data[:-100] + (bytes([data[-100] ^ 1]) + data[-99:] if damage == "flip" else b""))
    if damage == "delete":
        path.unlink()
    with pytest.raises(InputError, match=f"{BLOCK_FILE}.*{cause}"):
        load_with(path.parent, streamed)


def test_a_newer_format_is_refused(stored, own):
    folder = own(stored)
    edit_json(folder / "snugfit.json", format_version=3)
    with pytest.raises(InputError, match="Upgrade"):
        snugfit.load(folder)


def test_nothing_is_overwritten(llama, stored, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for output in (tmp_path, tmp_path / "notes.txt", llama, stored):
        before = contents(output)
        with pytest.raises(InputError, match="Name a new"):
            snugfit.quantize(llama, output, bits=3)
        assert contents(output) == before
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_full_disk_is_found_before_the_work(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(SnugfitError, match="1000 B free"):
        snugfit.quantize(llama, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_the_cache_is_keyed_by_revision_and_settings(llama, own):
    folder = own(llama)
    assert snugfit.load(folder, bits=4).snugfit_plan.quantize_peak_bytes
    assert not snugfit.load(folder, bits=4).snugfit_plan.quantize_peak_bytes
    for options in ({"bits": 3}, {"method": "rtn"}, {"group_size": 32}, {"dtype": "bfloat16"}):
        assert snugfit.plan(folder, **{"bits": 4} | options).quantize_peak_bytes
    save_tiny(folder, num_hidden_layers=2)
    assert len(snugfit.load(folder, bits=4).model.layers) == 2
    assert len(list_entries()) == 2


@pytest.mark.parametrize("tier", [None, "streamed"])
def test_a_warm_start_checks_every_weight_once(llama, monkeypatch, tier):
    snugfit.load(llama, bits=4)
    checked, compare = [], Store._compare

    def record(self, param, part, checksum):
        checked.append((param.name, part))
        compare(self, param, part, checksum)

    monkeypatch.setattr(Store, "_compare", record)
    params = load_with(llama, tier=tier, bits=4).snugfit_plan.anatomy.params
    assert sorted(checked) == sorted((param.name, part) for param in params for part in param.layouts())


def test_two_processes_share_one_cache_entry(llama):
    line = command("run", llama, "--bits", 4, "--prompt", "hi", "--temperature", 0, "--max-new-tokens", 8, "--json")
    processes = [subprocess.Popen(line, stdout=subprocess.PIPE) for _ in range(2)]
    first, second = (json.loads(process.communicate()[0]) for process in processes)
    assert first["token_ids"] == second["token_ids"]
    assert [entry.state for entry in list_entries()] == ["ready"]


def test_a_second_writer_waits_for_the_first(llama, stored, tmp_path):
    output = tmp_path / "out"
    partial_folder(output).mkdir()
    lock = partial_lock(output)
    lock.acquire()

    class FirstWriter(snugfit.Progress):
        def note(self, message):
            assert "Waiting" in message
            shutil.copytree(stored, output)
            (output / "first").touch()
            lock.release()

    snugfit.quantize(llama, output, progress=FirstWriter())
    assert (output / "first").exists()


def test_cache_list_and_remove(cli, llama, cache):
    model = load_with(llama, tier="streamed", bits=4)
    expected = logits(model)
    snugfit.load(llama, bits=8)
    (cache / "photos").mkdir()
    first, _ = cli("cache", "list", "--json").json["entries"]
    assert first["id"] in cli("cache", "list").out
    assert cli("cache", "remove", "unknown").code == cli("cache", "remove").code == 2
    assert cli("cache", "remove", first["id"]).code == 0
    assert len(list_entries()) == 1
    assert cli("cache", "remove", llama).code == 0
    assert cli("cache", "remove", "--all").code == 0
    assert [path.name for path in cache.iterdir()] == ["photos"]
    assert torch.equal(logits(model), expected)
