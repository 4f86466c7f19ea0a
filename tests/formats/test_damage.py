"""Files that are cut, changed by one bit, too new or absurd are refused by name, and never load wrongly."""

import json
import random
import shutil
from functools import partial

import pytest
import torch
from checks import contents, edit_json, logits
from tiny import save_tiny, tiny_tokenizer
from transformers import AutoTokenizer
from tuning import train

import snugfit
from snugfit import InputError


def damaged(data, moments):
    """One flipped bit, anywhere or near the start where headers are, or a cut."""
    at = moments.randrange(len(data) if moments.random() < 0.6 else min(len(data), 1500))
    if moments.random() < 0.2:
        return data[:at]
    return data[:at] + bytes([data[at] ^ 1 << moments.randrange(8)]) + data[at + 1 :]


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    save_tiny(folder := tmp_path_factory.mktemp("small"), num_hidden_layers=1)
    return folder


@pytest.mark.full
def test_a_damaged_store_is_refused_or_unharmed(small, tmp_path):
    folder, moments, refused = snugfit.quantize(small, tmp_path / "stored").path, random.Random(0), 0
    expected, files = logits(snugfit.load(folder)), contents(folder)
    names = [name for name in sorted(files) if name.startswith(("weights", "snugfit"))]
    for name in names * 15:
        (folder / name).write_bytes(damaged(files[name], moments))
        try:
            assert torch.equal(logits(snugfit.load(folder)), expected), name
        except InputError as error:
            assert str(folder) in str(error)  # noqa: PT017
            refused += 1
        (folder / name).write_bytes(files[name])
    assert refused > 30


@pytest.mark.sample(3)
@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"])
@pytest.mark.parametrize("kind", ["stored", "exported"])
def test_a_damaged_small_file_is_refused_or_changes_nothing_that_matters(small, tmp_path, kind, name):
    write = partial(snugfit.quantize, method="rtn") if kind == "stored" else partial(snugfit.export, format="hf")
    folder, moments, refused = write(small, tmp_path / "out").path, random.Random(0), 0
    expected, data = logits(snugfit.load(folder)), (folder / name).read_bytes()
    for _ in range(30):
        (folder / name).write_bytes(damaged(data, moments))
        try:
            assert torch.equal(logits(snugfit.load(folder)), expected)
            assert name == "config.json"
        except InputError:
            refused += 1
    assert refused > 20


def test_a_changed_setting_is_refused_if_the_weights_depend_on_it(cli, stored, own, tmp_path):
    path = (folder := own(stored)) / "config.json"
    edit_json(path, max_position_embeddings=99)
    with pytest.warns(UserWarning, match="max_position_embeddings was .* and is 99"):
        assert snugfit.load(folder).config.max_position_embeddings == 99
    edit_json(path, rope_parameters=json.loads(path.read_text())["rope_parameters"] | {"rope_theta": 30000.0})
    result = cli("export", folder, "--format", "hf", "--output", tmp_path / "out")
    assert (result.code, "rope_parameters.rope_theta was 10000.0 and is 30000.0" in result.err) == (2, True)
    edit_json(folder / "snugfit.json", config=json.loads(path.read_text()))
    assert snugfit.load(folder).config.rope_parameters["rope_theta"] == 30000


def test_a_tokenizer_may_be_saved_anew(cli, stored, own):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = "four"
    tokenizer.save_pretrained(folder := own(stored))
    assert cli("run", folder, "--prompt", "a", "--max-new-tokens", 1, "--json").json["prompt_tokens"] == 4


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("inline", [False, True])
def test_the_template_is_still_checked_after_the_tokenizer_is_saved_anew(small, own, tmp_path, inline):
    source = own(small)
    if inline:
        (source / "chat_template.jinja").unlink()
        edit_json(source / "tokenizer_config.json", chat_template=tiny_tokenizer().chat_template)
    folder = snugfit.quantize(source, tmp_path / "stored", method="rtn").path
    AutoTokenizer.from_pretrained(folder).save_pretrained(folder)
    assert snugfit.plan(folder).fits
    (folder / "chat_template.jinja").write_text(tiny_tokenizer().chat_template.replace("assistant", "assiXtant"))
    with pytest.warns(UserWarning, match="chat template is not the one"):
        snugfit.plan(folder)


def test_an_adapter_with_another_scale_or_no_tokenizer_is_refused(small, pairs, tmp_path):
    run = train(small, pairs, tmp_path / "run", steps=1).path
    for key, value in (("use_rslora", True), ("alpha_pattern", {"q_proj": 900})):
        edit_json(run / "adapter_config.json", **{key: value})
        with pytest.raises(InputError, match=f"{key} was null"):
            snugfit.plan(small, adapter=run)
        edit_json(run / "adapter_config.json", **{key: type(value)()})
    assert snugfit.plan(small, adapter=run).fits
    for path in (*run.glob("tokenizer*"), run / "chat_template.jinja"):
        path.unlink()
    with pytest.raises(InputError, match=r"tokenizer\.json is missing"):
        snugfit.plan(small, adapter=run)


@pytest.mark.filterwarnings("error:.*config.json has changed")
def test_a_config_that_says_the_same_draws_no_warning(llama, own, tmp_path):
    edit_json((source := own(llama)) / "config.json", unset=float("nan"))
    model = snugfit.load(snugfit.quantize(source, tmp_path / "stored").path)
    model.config.pad_token_id = 5
    model.save_pretrained(folder := tmp_path / "saved")
    text = json.dumps(json.loads((folder / "config.json").read_text()) | {"note": "mine"}, indent=4, sort_keys=True)
    (folder / "config.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert snugfit.load(folder).config.pad_token_id == 5


@pytest.mark.parametrize("format", ["hf", "gguf"])
def test_damage_is_not_exported_or_saved(stored, own, tmp_path, format):
    model = snugfit.load(folder := own(stored), page_cache=False)
    with (folder / "weights-00002.safetensors").open("r+b") as file:
        last = file.read()[-1]
        file.seek(-1, 2)
        file.write(bytes([last ^ 1]))
    with pytest.raises(InputError, match="checksum"):
        snugfit.export(folder, tmp_path / "out", format)
    with pytest.raises(InputError, match="checksum"):
        model.save_pretrained(tmp_path / "saved")
    assert not (tmp_path / "out").exists()
    assert not contents(tmp_path / "saved")


@pytest.mark.sample(4)
@pytest.mark.parametrize("harm", ["cut", "flipped", "deleted"])
@pytest.mark.parametrize("format", ["hf", "gguf", None])
def test_a_second_run_does_not_call_a_damaged_result_finished(small, tmp_path, format, harm):
    def write():
        return snugfit.export(small, tmp_path / "out", format) if format else snugfit.quantize(small, tmp_path / "out")

    path = write().path
    path = path if path.is_file() else max(path.glob("*.safetensors"))
    data = path.read_bytes()
    path.write_bytes(data[:-100] if harm == "cut" else data[:-1] + bytes([data[-1] ^ 1]))
    if harm == "deleted":
        path.unlink()
    if (format, harm) == ("gguf", "deleted"):
        assert write().path.read_bytes() == data
        return
    before = contents(tmp_path)
    with pytest.raises(InputError, match=r"damaged|checksum|cut short|missing"):
        write()
    assert contents(tmp_path) == before


def test_a_damaged_checkpoint_is_refused_or_unharmed(small, pairs, tmp_path):
    start, run, moments, refused = (
        train(small, pairs, tmp_path / "start", steps=2).path,
        tmp_path / "run",
        random.Random(0),
        0,
    )
    files = contents(start)
    expected = (
        train(small, pairs, shutil.copytree(start, tmp_path / "whole")).path / "adapter_model.safetensors"
    ).read_bytes()
    for name in [name for name in sorted(files) if name.startswith(("checkpoints", "training"))] * 8:
        shutil.rmtree(run, ignore_errors=True)
        (shutil.copytree(start, run) / name).write_bytes(damaged(files[name], moments))
        try:
            train(small, pairs, run)
        except InputError as error:
            assert str(run) in str(error)  # noqa: PT017
            assert (run / "adapter_model.safetensors").read_bytes() == files["adapter_model.safetensors"]
            refused += 1
        else:
            assert (run / "adapter_model.safetensors").read_bytes() == expected, name
    assert refused > 15


def test_newer_formats_are_refused_and_left_alone(small, stored, own, pairs, tmp_path):
    folder, run = own(stored), train(small, pairs, tmp_path / "run", steps=1).path
    edit_json(folder / "snugfit.json", format_version=3)
    edit_json(run / "training.json", format_version=3)
    before = contents(tmp_path / "own"), contents(run)
    for work in (
        lambda: snugfit.export(folder, tmp_path / "out", "hf"),
        lambda: snugfit.quantize(small, folder),
        lambda: train(small, pairs, run),
    ):
        with pytest.raises(InputError, match="Upgrade"):
            work()
    assert (contents(tmp_path / "own"), contents(run)) == before


@pytest.mark.parametrize("name", ["../outside.safetensors", "/etc/hostname", "a/../../outside.safetensors", "a\0b"])
def test_a_manifest_or_index_cannot_name_a_file_outside(llama, stored, own, tmp_path, name):
    shutil.copy(llama / "model.safetensors", tmp_path / "outside.safetensors")
    manifest = json.loads(((folder := own(stored)) / "snugfit.json").read_text())
    manifest["tensors"]["model.norm.weight"]["file"] = name
    (folder / "snugfit.json").write_text(json.dumps(manifest))
    (shutil.copytree(llama, dense := tmp_path / "dense") / "model.safetensors").unlink()
    (dense / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"model.norm.weight": name}}))
    for model in (folder, dense):
        with pytest.raises(InputError, match="outside its folder"):
            snugfit.export(model, tmp_path / "out", "hf")


@pytest.mark.parametrize(
    "changes",
    [
        {"num_hidden_layers": 10**9},
        {"vocab_size": 10**15},
        {"vocab_size": 4 * 10**9},
        {"hidden_size": 2**31},
        {"intermediate_size": 2**32},
        {"head_dim": 2**31},
        {"num_attention_heads": 10**12},
        {"num_key_value_heads": 10**12},
        {"hidden_size": -64},
        {"num_hidden_layers": -1},
        {"num_hidden_layers": 1e9},
        {"vocab_size": 0},
    ],
    ids=str,
)
def test_an_absurd_config_is_refused_before_anything_is_built(cli, llama, own, monkeypatch, changes):
    edit_json((folder := own(llama)) / "config.json", **changes)
    monkeypatch.setattr("snugfit.modeling.source.build_skeleton", None)
    result = cli("plan", folder)
    assert result.code == 2
    assert next(iter(changes)) in result.err


@pytest.mark.parametrize(
    ("length", "entry", "cause"),
    [
        (2**62, {}, "not a safetensors file"),
        (None, {"shape": [2**40, 2**20], "data_offsets": [0, 2**62]}, "cut short"),
        (None, {"shape": [2**63] * 50_000}, "damaged"),
        (None, {"shape": [-1, -4]}, "damaged"),
    ],
)
def test_an_absurd_header_is_refused(llama, own, length, entry, cause):
    header = json.dumps({"x": {"dtype": "F32", "shape": [4], "data_offsets": [0, 16]} | entry}).encode()
    path = own(llama) / "model.safetensors"
    path.write_bytes((length or len(header)).to_bytes(8, "little") + header + bytes(16))
    with pytest.raises(InputError, match=f"model.safetensors.*{cause}"):
        snugfit.load(path.parent)
