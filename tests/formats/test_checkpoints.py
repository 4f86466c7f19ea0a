"""Checkpoints in the forms that they are published in."""

import json
import os
from functools import partial

import pytest
import torch
from checks import dense_state, edit_json, load_with, logits, relative_error
from safetensors.torch import load_file, save_file
from tiny import save_tiny, tiny_model
from transformers.integrations.mxfp4 import _convert_moe_packed_tensors

import snugfit
from snugfit import InputError
from snugfit.io.safetensors import open_safetensors


def take_tensors(folder):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    return tensors


def assert_holds(folder, model):
    for streamed in (False, True):
        found = dense_state(load_with(folder, streamed, bits="none"))
        torch.testing.assert_close(found, model.state_dict(), rtol=0, atol=0)


@pytest.mark.sample(4)
@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_shards_that_split_blocks(tmp_path, family, dtype):
    model = tiny_model(family).to(dtype)
    model.save_pretrained(tmp_path, max_shard_size="40KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 4
    assert_holds(tmp_path, model)


def test_bin_with_ties_and_transposed_storage(tmp_path):
    model = save_tiny(tmp_path, "gpt2")
    take_tensors(tmp_path)
    state = {name.removeprefix("transformer."): tensor for name, tensor in model.state_dict().items()}
    state |= {"h.0.attn.bias": torch.ones(4, 4), "h.1.mlp.c_fc.weight": state["h.1.mlp.c_fc.weight"].T.contiguous().T}
    torch.save(state, tmp_path / "pytorch_model.bin")
    assert_holds(tmp_path, model)


def test_a_pickle_is_never_run(llama, own):
    folder = own(llama)

    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(folder / "ran"),)

    torch.save(take_tensors(folder) | {"extra": Payload()}, folder / "pytorch_model.bin")
    with pytest.raises(InputError, match="objects besides tensors"):
        snugfit.load(folder)
    assert not (folder / "ran").exists()


@pytest.mark.sample(5)
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@pytest.mark.parametrize(
    ("block", "suffix"),
    [
        ((24, 48), "weight_scale_inv"),
        ((1, 999), "weight_scale"),
        ((999, 999), "weight_scale"),
        ((8, 8), "weight_scale_inv"),  # as many blocks as rows
        ((24, 48), "scale"),
        ((24, 48), "qscale_weight"),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float8_e8m0fnu], ids=str)
def test_fp8(tmp_path, family, block, suffix, dtype):
    model = save_tiny(tmp_path / "fp8", family)
    tensors = take_tensors(tmp_path / "fp8")
    plain = dict(tensors)
    for name in [name for name in tensors if name.endswith("proj.weight")]:
        rows, cols = tensors[name].shape
        scales = torch.rand(-(-rows // block[0]), -(-cols // block[1])) / 100 + 0.005
        scales = scales.to(dtype)
        spread = scales.float().repeat_interleave(block[0], 0)[:rows].repeat_interleave(block[1], 1)[:, :cols]
        tensors[name], tensors[name.removesuffix("weight") + suffix] = (
            (tensors[name] / spread).to(torch.float8_e4m3fn),
            scales,
        )
        plain[name] = tensors[name].float() * spread
    save_file(tensors, tmp_path / "fp8/model.safetensors")
    edit_json(
        tmp_path / "fp8/config.json",
        quantization_config={"quant_method": "fp8", "weight_block_size": [24, 48] if 999 in block else block},
    )
    model.config.save_pretrained(tmp_path / "plain")
    save_file(plain, tmp_path / "plain/model.safetensors")
    assert_holds(tmp_path / "fp8", type(model).from_pretrained(tmp_path / "plain"))


@pytest.mark.parametrize(
    ("dtype", "leaf", "scale", "factor"),
    [
        (torch.float8_e4m3fn, "scale_weight", torch.tensor(0.01), 0.01),
        (torch.float8_e4m3fnuz, "weight_scale", torch.tensor(0.01), 0.01),
        (torch.float8_e5m2fnuz, "weight_scale", torch.tensor(0.01), 0.01),
        (torch.float8_e4m3fn, "weight_scale", torch.full((96, 1), 120, dtype=torch.uint8), 2**-7),
        (torch.float8_e4m3fn, None, None, 1),
        (torch.float8_e4m3fn, "w_scale", torch.tensor(0.01), None),
    ],
)
def test_fp8_that_the_config_does_not_mention(llama, own, dtype, leaf, scale, factor):
    tensors, name = take_tensors(folder := own(llama)), "model.layers.1.mlp.up_proj.weight"
    tensors[name] = (tensors[name] * 100).to(dtype)
    save_file(tensors | ({name.replace("weight", leaf): scale} if leaf else {}), folder / "model.safetensors")
    if factor is None:
        with pytest.raises(InputError, match="no scales that snugfit knows"):
            snugfit.plan(folder)
    else:
        assert torch.equal(snugfit.load(folder).get_parameter(name), tensors[name].float() * factor)


@pytest.mark.parametrize("dtype", [torch.uint16, torch.uint32, torch.uint64], ids=str)
def test_wide_unsigned_integers_are_read(tmp_path, dtype):
    values = [0, 1, torch.iinfo(dtype).max]
    save_file({"ids": torch.tensor(values, dtype=dtype)}, tmp_path / "ids.safetensors")
    assert open_safetensors(tmp_path / "ids.safetensors")["ids"].read().tolist() == values


@pytest.mark.parametrize("name", ["other.safetensors", "other.safetensors.index.json"])
def test_the_weights_that_the_config_names_are_read_and_exported(llama, own, tmp_path, name):
    tensors = {key: -values for key, values in load_file(llama / "model.safetensors").items()}
    edit_json((folder := own(llama)) / "config.json", transformers_weights=name)
    with pytest.raises(InputError, match="names as transformers_weights"):
        snugfit.plan(folder)
    save_file(tensors, folder / "other.safetensors")
    index = {"weight_map": dict.fromkeys(tensors, "other.safetensors")}
    (folder / "other.safetensors.index.json").write_text(json.dumps(index))
    stored = snugfit.quantize(folder, tmp_path / "stored", method="rtn").path
    for model in (folder, stored, snugfit.export(stored, tmp_path / "dense", "hf").path):
        assert torch.equal(snugfit.load(model).model.norm.weight, tensors["model.norm.weight"])


def test_a_final_norm_that_the_config_removes_is_refused(tmp_path):
    save_tiny(tmp_path, "opt")
    edit_json(tmp_path / "config.json", _remove_final_layer_norm=True)
    with pytest.raises(InputError, match=r"decoder\.final_layer_norm.*config leaves out"):
        snugfit.plan(tmp_path)


@pytest.mark.parametrize(("scales", "cause"), [(None, "has no scales"), (torch.ones(3, 5), "scales of shape")])
def test_fp8_that_cannot_be_read_is_refused_by_the_plan(llama, own, scales, cause):
    tensors, name = take_tensors(folder := own(llama)), "model.layers.1.mlp.up_proj.weight"
    tensors |= {name: tensors[name].to(torch.float8_e4m3fn)} | ({} if scales is None else {f"{name}_scale": scales})
    save_file(tensors, folder / "model.safetensors")
    edit_json(folder / "config.json", quantization_config={"quant_method": "fp8"})
    with pytest.raises(InputError, match=cause):
        snugfit.plan(folder)


@pytest.mark.sample(3)
@pytest.mark.parametrize(
    ("name", "matters"),
    [
        ("model.layers.4.mlp.up_proj.weight", True),
        ("model.layers.0.self_attn.q_proj.bias", True),
        ("model.layers.0.self_attn.q_norm.weight", True),
        ("lm_head.bias", True),
        ("model.layers.0.self_attn.sinks", True),
        ("model.layers.0.mlp.gate.e_score_correction_bias", True),
        ("model.embed_positions.weight", True),
        ("model.embed_layernorm.weight", True),
        ("model.layers.0.self_attn.masked_bias", False),
        ("model.layers.0.self_attn.bias", False),
        ("model.layers.0.mlp.up_proj.input_scale", False),
        ("model.vision_tower.post_layernorm.weight", False),
        ("model.ln_vision.weight", False),
        ("mtp.norm.weight", False),
        ("model.layers.0.self_attn.rotary_emb.inv_freq", False),
        ("model.layers.0.self_attn.k_scale", False),
        ("v_head.summary.weight", False),
    ],
)
def test_tensors_that_the_config_leaves_out(llama, own, name, matters):
    unused = {"unused": torch.ones(2, dtype=torch.complex64)}  # of a dtype that snugfit does not know
    save_file(take_tensors(folder := own(llama)) | {name: torch.ones(8)} | unused, folder / "model.safetensors")
    if matters:
        with pytest.raises(InputError, match=f"holds {name}, which its config leaves out"):
            snugfit.plan(folder)
    else:
        assert_holds(folder, tiny_model("llama"))


def test_layers_that_predict_further_tokens_pass(llama, own):
    extra = {f"model.layers.4.{name}": torch.ones(8) for name in ("enorm.weight", "mlp.gate.e_score_correction_bias")}
    save_file(take_tensors(folder := own(llama)) | extra, folder / "model.safetensors")
    edit_json(folder / "config.json", num_nextn_predict_layers=1)
    assert snugfit.plan(folder).fits


@pytest.mark.parametrize("at", [5000, None])
def test_a_file_that_has_grown_is_refused(llama, own, at):
    data = (path := own(llama) / "model.safetensors").read_bytes()
    path.write_bytes(data[:at] + data[at or -64 :][:64] + data[at or len(data) :])
    with pytest.raises(InputError, match="64 bytes more than its header lists"):
        snugfit.plan(path.parent)


@pytest.mark.parametrize(("family", "sizes"), [("gpt_oss", {"intermediate_size": 1024}), ("gpt2", {"n_inner": 2048})])
def test_transposed_matrices_are_read_only_a_few_times(tmp_path, family, sizes, monkeypatch):
    width = {"gpt2": {"n_embd": 1024, "n_layer": 1}, "gpt_oss": {"hidden_size": 1024, "num_hidden_layers": 1}}[family]
    save_tiny(dense := tmp_path / "dense", family, **sizes, **width)
    counts, read = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *arguments: counts.append(read(*arguments)) or counts[-1])
    for work in (partial(snugfit.quantize, method="rtn"), partial(snugfit.export, format="hf")):
        counts.clear()
        work(dense, tmp_path / work.func.__name__)
        assert 1 <= sum(counts) / (dense / "model.safetensors").stat().st_size + 0.01 < 4


def test_mxfp4_experts(tmp_path):
    model = save_tiny(tmp_path, "gpt_oss")
    tensors = take_tensors(tmp_path)
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, cols, rows = tensors.pop(name).shape
        blocks = torch.randint(256, (experts, rows, cols // 32, 16), dtype=torch.uint8)
        scales = torch.randint(119, 123, blocks.shape[:-1], dtype=torch.uint8)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        model.get_parameter(name).data = _convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    save_file(tensors, tmp_path / "model.safetensors")
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "mxfp4"})
    assert_holds(tmp_path, model)


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_the_text_model_inside_a_multimodal_one(llama, own, tmp_path, prefix):
    folder = own(llama)
    tensors = {name.replace("model.", prefix, 1): tensor for name, tensor in take_tensors(folder).items()}
    save_file(tensors | {"vision_tower.post_layernorm.weight": torch.ones(8)}, folder / "model.safetensors")
    text = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({"model_type": "llava", "text_config": text}))
    model = snugfit.load(snugfit.quantize(folder, tmp_path / "out", bits=8).path)
    assert relative_error(logits(model), logits(tiny_model("llama"))) < 0.03


@pytest.mark.parametrize("method", ["hqq", "quanto", "torchao"])
def test_other_quantizers_are_refused_by_name(llama, own, method):
    edit_json((folder := own(llama)) / "config.json", quantization_config={"quant_method": method})
    with pytest.raises(InputError, match=f"quantized with {method}"):
        snugfit.plan(folder)


@pytest.mark.parametrize("damage", [lambda path: os.truncate(path, 9000), os.remove], ids=["cut", "missing"])
def test_a_damaged_shard_is_named(tmp_path, damage):
    tiny_model("llama").save_pretrained(tmp_path, max_shard_size="200KB")
    damage(shard := sorted(tmp_path.glob("*.safetensors"))[1])
    with pytest.raises(InputError, match=shard.name):
        snugfit.load(tmp_path)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"num_hidden_layers": 5}, r"no tensor for model\.layers\.4"),
        ({"intermediate_size": 128}, "its config calls for"),
        ({"tie_word_embeddings": True}, "different values"),
        ({"num_hidden_layers": 10**9}, "accepts up to"),
        ({"model_type": "novel"}, "unknown to transformers"),
    ],
)
def test_a_config_that_does_not_match(llama, own, changes, cause):
    edit_json((folder := own(llama)) / "config.json", **changes)
    with pytest.raises(InputError, match=cause):
        snugfit.load(folder)


def test_an_index_cannot_point_outside_the_folder(llama, own):
    folder = own(llama)
    (folder / "model.safetensors").rename(folder.parent / "model.safetensors")
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../model.safetensors"}}')
    with pytest.raises(InputError, match="outside its folder"):
        snugfit.load(folder)


REMOTE_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM
open({marker!r}, "w").close()
class OwnConfig(LlamaConfig):
    model_type = "own"
class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_remote_code_runs_only_when_trusted(llama, own, tmp_path):
    folder, marker = own(llama), tmp_path / "ran"
    (folder / "custom.py").write_text(REMOTE_CODE.format(marker=str(marker)))
    classes = {"AutoConfig": "custom.OwnConfig", "AutoModelForCausalLM": "custom.OwnModel"}
    edit_json(folder / "config.json", model_type="own", auto_map=classes)
    with pytest.raises(InputError, match="--trust-remote-code"):
        snugfit.load(folder)
    assert not marker.exists()
    output = snugfit.quantize(folder, tmp_path / "out", bits=8, trust_remote_code=True).path
    model = snugfit.load(output, trust_remote_code=True)
    assert type(model).__name__ == "OwnModel"
    assert relative_error(logits(model), logits(tiny_model("llama"))) < 0.03


@pytest.mark.parametrize("role", ["draft", "reference"])
def test_trust_covers_only_the_model_itself(llama, own, tmp_path, role):
    folder, marker = own(llama), tmp_path / "ran"
    (folder / "custom.py").write_text(REMOTE_CODE.format(marker=str(marker)))
    edit_json(folder / "config.json", model_type="own", auto_map={"AutoConfig": "custom.OwnConfig"})
    (tmp_path / "text").write_text("Some text.")
    work = snugfit.plan if role == "draft" else partial(snugfit.evaluate, text=tmp_path / "text")
    with pytest.raises(InputError, match="covers only that of"):
        work(llama, trust_remote_code=True, **{role: folder})
    assert not marker.exists()
