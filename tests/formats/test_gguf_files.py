"""GGUF files as models. llama.cpp's programs make them, and the gguf library says what they hold."""

import warnings

import gguf
import numpy as np
import pytest
import torch
from checks import dense_state, generated_logits, load_with, logits, relative_error
from exports import export, llama_cpp, llama_cpp_predictions, needs_llama_cpp
from tiny import save_tiny, tiny_tokenizer
from tuning import metrics, train, write_pairs

import snugfit
from snugfit import InputError
from snugfit.formats.gguf.blocks import decode
from snugfit.formats.gguf.tensors import values_of
from snugfit.kernels import dispatch
from snugfit.quant.lattice import fit_lattice
from snugfit.quant.packed import pack
from snugfit.quantizing.calibration import BUILT_IN
from snugfit.spec.gguf_types import READ_TYPES, REFIT_BITS
from snugfit.spec.scheme import Scheme

WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2}  # K types need rows of 256
SMALL = {"dtype": "float32", "context": 64, "forward_tokens": 64}
HYBRID = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
HYBRID |= {"layer_types": ["linear_attention", "full_attention"]}


def random_blocks(kind, rows=40, cols=512):
    """Any bytes are a block, but for scales that are not finite or are far apart."""
    values, nbytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    blocks = torch.randint(256, (60 * rows * cols // values, nbytes), generator=torch.Generator().manual_seed(0)).byte()
    if kind == "MXFP4":
        blocks[:, 0] = blocks[:, 0] % 12 + 115
    with np.errstate(all="ignore"):
        sizes = values_of(blocks, kind).abs().amax(1)
    return blocks[(sizes > 1e-3) & (sizes < 3e3)][: rows * cols // values].view(rows, -1)


@pytest.mark.parametrize("kind", READ_TYPES)
def test_blocks_keep_their_values_and_run_in_the_kernel(kind):
    expected = values_of(data := random_blocks(kind), kind)
    weight, x = pack(decode(data, kind, 512), READ_TYPES[kind]), torch.randn(5, 512)
    assert relative_error(weight.dequantize(), expected) < 1e-7
    assert sum(part.nbytes for part in weight.parts().values()) / 48 <= 1.2 * data.nbytes / 40
    with warnings.catch_warnings(action="error"):
        assert relative_error(dispatch.matmul(x, weight), x @ expected.T) < 0.02


@pytest.mark.parametrize("kind", REFIT_BITS)
def test_the_other_types_lose_little_when_they_are_quantized_again(kind):
    values, scheme = values_of(random_blocks(kind), kind), Scheme(REFIT_BITS[kind], 32, float_zeros=True)
    most = 2e-3 if kind in ("TQ1_0", "TQ2_0", "IQ1_S", "IQ3_S") else 0.13 if kind == "IQ1_M" else 0.07
    assert relative_error(fit_lattice(values, scheme).dequantize(scheme), values) < most


def test_every_type_that_the_library_decodes_is_read():
    decoded = {kind.name for kind in gguf.quants._type_traits} - {"BF16"}
    assert decoded == READ_TYPES.keys() | REFIT_BITS.keys()


def made_by_llama_cpp(folder, kind, family="llama", **changes):
    """The file, and the model with the values that llama.cpp itself decodes from it."""
    model = save_tiny(folder / "dense", family, **WIDE | changes).requires_grad_(False)
    dense, path = export(folder / "dense", folder / "dense.gguf").path, folder / f"tiny-{kind}.gguf"
    llama_cpp("llama-quantize", dense, path, kind, 1)
    llama_cpp("llama-quantize", "--allow-requantize", path, folder / "decoded.gguf", "F32", 1)
    model.load_state_dict(dense_state(snugfit.load(folder / "decoded.gguf", **SMALL)))
    return path, model


@pytest.mark.sample(3)
@needs_llama_cpp
@pytest.mark.parametrize(
    ("kind", "family", "changes"),
    [("Q4_K_M", "llama", {}), ("IQ4_XS", "granitemoe", {}), ("Q5_K_M", "qwen3_5_text", HYBRID), ("Q5_1", "gpt2", {})],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_quantized_file_runs_with_its_own_values(tmp_path, kind, family, changes):
    path, expected = made_by_llama_cpp(tmp_path, kind, family, **changes)
    with warnings.catch_warnings(action="error"):
        model = snugfit.load(path, **SMALL)
    assert model.snugfit_plan.kept == "keep"
    torch.testing.assert_close(dense_state(model), expected.state_dict(), rtol=0, atol=2e-7)
    assert relative_error(logits(model), logits(expected)) < 0.15
    assert torch.equal(generated_logits(load_with(path, "streamed", **SMALL)), generated_logits(model))


@needs_llama_cpp
def test_qlora_on_a_file_resumes_and_exports_for_llama_cpp(tmp_path, monkeypatch):
    path, base = made_by_llama_cpp(tmp_path, "Q4_K_M")
    data, run = write_pairs(tmp_path / "pairs.jsonl"), tmp_path / "pirate"
    train(path, data, run, steps=2, save_every=2)
    assert train(path, data, run, steps=8, bits=4).plan.kept == "keep"
    assert metrics(run)[-1]["loss"] < metrics(run)[0]["loss"]
    tuned = snugfit.load(run, **SMALL)  # an adapter's folder stands for its base too
    result = export(run, tmp_path / "tuned.gguf")
    reader = gguf.GGUFReader(result.path)
    assert reader.fields["general.name"].contents() == "tiny-Q4_K_M-pirate"
    assert {tensor.tensor_type.name for tensor in reader.tensors} == {"F32", "Q8_0", "Q4_K", "Q6_K"}
    ids, found = llama_cpp_predictions(result.path, BUILT_IN.read_text()[:400], 64)
    errors = [relative_error(found, logits(each, ids)[0, 32:-1].log_softmax(-1)) for each in (tuned, base)]
    assert 3 * errors[0] < errors[1]


@needs_llama_cpp
def test_split_files_are_one_model(llama, tmp_path):
    path = export(llama, tmp_path / "whole.gguf").path
    llama_cpp("llama-gguf-split", "--split-max-tensors", 15, path, tmp_path / "tiny")
    first, second, third = sorted(tmp_path.glob("tiny-*"))
    assert torch.equal(logits(snugfit.load(second)), logits(snugfit.load(path)))
    third.unlink()
    with pytest.raises(InputError, match=f"There is no file {third}"):
        snugfit.plan(first)
    with pytest.raises(InputError, match="one of 3 files"):
        snugfit.plan(first.rename(tmp_path / "renamed.gguf"))


def rewritten(path, output, keys=None, extra=None):
    reader, keys = gguf.GGUFReader(path), keys or {}
    writer = gguf.GGUFWriter(output, keys.pop("arch", reader.fields["general.architecture"].contents()))
    for name, field in reader.fields.items():
        if not (name.startswith("GGUF.") or name in ("general.architecture", *keys)):
            writer.add_key_value(name, field.contents(), *field.types)
    for name, value in keys.items():
        if value is not None:
            writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
    for name, values in ({each.name: each.data for each in reader.tensors} | (extra or {})).items():
        if values is not None:
            writer.add_tensor(
                name, values, raw_dtype=gguf.GGMLQuantizationType.NVFP4 if values.dtype == np.uint8 else None
            )
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()
    return output


@pytest.fixture(scope="module")
def plain(llama, tmp_path_factory):
    return export(llama, tmp_path_factory.mktemp("gguf") / "plain.gguf").path


@pytest.mark.parametrize(
    ("keys", "extra", "message"),
    [
        ({"arch": "rwkv7"}, None, "of the architecture rwkv7"),
        ({"llama.pooling_type": 1}, None, "an embedding model"),
        ({"tokenizer.ggml.pre": "kimi-k2"}, None, "splits words by 'kimi-k2'"),
        ({"llama.attention.temperature_scale": 0.1}, None, "scales attention by position"),
        ({"llama.block_count": None}, None, "lacks llama.block_count"),
        ({"llama.feed_forward_length": 8}, None, "its metadata calls for"),
        (None, {"blk.1.ffn_up.weight": None}, "has no tensor blk.1.ffn_up.weight"),
        (None, {"blk.1.attn_q.scale": np.ones(1, np.float32)}, "holds blk.1.attn_q.scale"),
        (None, {"blk.1.ffn_norm.weight": np.ones(64, np.int32)}, "of the type I32"),
    ],
)
def test_plan_refuses_a_file_that_would_be_misread(plain, tmp_path, keys, extra, message):
    with pytest.raises(InputError, match=message):
        snugfit.plan(rewritten(plain, tmp_path / "changed.gguf", keys, extra))


def test_a_setting_that_is_passed_over_draws_a_warning(plain, tmp_path):
    changed = rewritten(plain, tmp_path / "changed.gguf", {"llama.attention.clamp_kqv": 8.0})
    for _ in range(2):
        with pytest.warns(UserWarning, match="sets attention.clamp_kqv"):
            snugfit.plan(changed)


def test_an_ordinary_token_that_pads_stays_ordinary(plain, tmp_path):
    ids = tiny_tokenizer()("a!b").input_ids
    changed = rewritten(plain, tmp_path / "changed.gguf", {"tokenizer.ggml.padding_token_id": ids[1]})
    assert snugfit.Engine(changed).tokenizer.decode(ids, skip_special_tokens=True) == "a!b"


def test_heads_may_be_counted_for_each_block(plain, tmp_path):
    config = (expected := snugfit.load(plain)).config
    counts = {"llama.attention.head_count_kv": [config.num_key_value_heads] * config.num_hidden_layers}
    assert torch.equal(logits(snugfit.load(rewritten(plain, tmp_path / "listed.gguf", counts))), logits(expected))


def test_nvfp4_has_a_scale_for_each_expert(tmp_path):
    save_tiny(tmp_path / "dense", "granitemoe", intermediate_size=64)
    path, scaled, decoded = export(tmp_path / "dense", tmp_path / "dense.gguf").path, {}, {}
    for each in gguf.GGUFReader(path).tensors:
        if each.name.endswith("exps.weight"):
            experts, rows, cols = each.data.shape
            blocks, scales = random_blocks("NVFP4", experts * rows, cols), (torch.rand(experts) + 0.2) * 1e-5
            scaled[each.name] = blocks.view(experts, rows, -1).numpy()
            scaled |= {each.name.replace("weight", leaf): scales.numpy() for leaf in ("scale", "input_scale")}
            decoded[each.name] = (values_of(blocks, "NVFP4").view(experts, rows, -1) * scales[:, None, None]).numpy()
    expected = snugfit.load(rewritten(path, tmp_path / "decoded.gguf", extra=decoded), **SMALL)
    for bits, rounding in (("none", 1e-6), ("keep", 1e-3)):
        model = snugfit.load(rewritten(path, tmp_path / f"{bits}.gguf", extra=scaled), bits=bits, **SMALL)
        torch.testing.assert_close(dense_state(model), dense_state(expected), rtol=rounding, atol=0)


def test_joined_tensors_are_taken_apart(plain, tmp_path):
    tensors, names = {each.name: each.data for each in gguf.GGUFReader(plain).tensors}, "qkv"
    names = [f"blk.0.attn_{each}.weight" for each in names]
    joined = dict.fromkeys(names) | {"blk.0.attn_qkv.weight": np.concatenate([tensors[name] for name in names])}
    changed = rewritten(plain, tmp_path / "joined.gguf", extra=joined)
    assert torch.equal(logits(snugfit.load(changed)), logits(snugfit.load(plain)))


@pytest.mark.parametrize("length", [0, 3, 20, 9000, -100])
def test_a_file_that_is_cut_short_is_refused(plain, tmp_path, length):
    (path := tmp_path / "cut.gguf").write_bytes(plain.read_bytes()[:length])
    with pytest.raises(InputError, match=r"cut short|not a GGUF file"):
        snugfit.plan(path)


def test_the_template_and_the_answer_are_the_original_models(llama, plain):
    engines = [snugfit.Engine(each, context=64) for each in (llama, plain)]
    assert engines[1].tokenizer.chat_template == tiny_tokenizer().chat_template
    first, second = (each.chat("Hi <s>", max_new_tokens=8, temperature=0) for each in engines)
    assert (first.prompt_tokens, first.token_ids) == (second.prompt_tokens, second.token_ids)
