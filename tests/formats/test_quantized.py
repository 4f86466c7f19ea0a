"""Checkpoints that other tools have quantized. Their own libraries packed them: see fixtures/quantized/make.py."""

import json
import subprocess
import warnings

import pytest
import torch
from checks import command, dense_state, edit_json, generated_logits, load_with, logits, relative_error
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from published import published
from safetensors.torch import load_file, save_file
from tiny import save_tiny, token_ids

import snugfit
from snugfit import InputError
from snugfit.formats.quantized import tensor
from snugfit.formats.quantized.integers import gptq_zeros
from snugfit.formats.stored.manifest import read_manifest
from snugfit.quantizing import importing

DOWN = "model.layers.1.mlp.down_proj"
SMALL = {"context": 64, "forward_tokens": 64}


def worst_error(model, expected):
    found = dense_state(model)
    return max(relative_error(found[name], values) for name, values in expected.state_dict().items())


@pytest.mark.sample(3)
@pytest.mark.parametrize(
    ("name", "bits", "rounding"),
    [
        *[(f"gptq-{each}", int(each[0]), 0) for each in ("4", "4-act-order", "3", "2-v2", "8")],
        ("awq", 4, 0),
        ("nvfp4", 4, 1e-7),
        *[(name, bits, 5e-4) for name, bits in (("nf4", 4), ("nf4-nested", 4), ("llm-int8", 8))],  # float16 scales
    ],
)
def test_each_format_keeps_its_values_and_its_bits(tmp_path, monkeypatch, name, bits, rounding):
    monkeypatch.setattr(importing, "RUN_WEIGHTS", 1)  # runs of 16 rows, which start within a word
    monkeypatch.setattr(tensor, "BAND_BYTES", 1536)  # and some cross the edge of a band
    expected = published(tmp_path, name)
    assert worst_error(snugfit.load(tmp_path, bits="none"), expected) < 2e-7
    with warnings.catch_warnings(action="error"):
        model = snugfit.load(tmp_path, **SMALL)
    assert (model.snugfit_plan.bits, model.snugfit_plan.kept) == (bits, "keep")
    assert worst_error(model, expected) <= rounding
    assert relative_error(logits(model), logits(expected)) < 0.01
    assert snugfit.plan(tmp_path).quantize_peak_bytes == 0


def packed_zeros(zeros, bits):
    return torch.tensor(
        [int("".join(f"{n:0{bits}b}" for n in reversed(zeros)), 2) >> 32 * w & 2**32 - 1 for w in range(bits)]
    )


OLD_OFFSETS = torch.tensor([int("001" * 10 + "00", 2), int("100" * 10 + "10", 2), int("010" * 10 + "01", 2)])


def test_three_bit_zero_points_of_an_old_gptqmodel():
    zeros = torch.randint(8, (32,), generator=torch.Generator().manual_seed(0)).tolist()
    assert gptq_zeros((packed_zeros(zeros, 3) - OLD_OFFSETS).int()[None], 3, "old v1")[0].tolist() == zeros


@pytest.mark.parametrize("bits", [3, 4])
def test_a_symmetric_layer_is_read_rightly_whatever_its_config_says(tmp_path, bits):
    def loaded(name, words, version):
        def change(own):
            stored = {key: each for key, each in own.items() if key.endswith("qzeros")}
            return {key: words.int().repeat(len(each), each.shape[1] // bits) for key, each in stored.items()}

        published(folder := tmp_path / name, f"gptq-{bits}", change)
        settings = json.loads((folder / "config.json").read_text())["quantization_config"]
        edit_json(folder / "config.json", quantization_config=settings | {"sym": True, "checkpoint_format": version})
        return snugfit.load(folder, bits="none").get_submodule(DOWN).weight

    middle, less = (packed_zeros([(1 << bits - 1) - n] * 32, bits) for n in (0, 1))
    expected = loaded("right", middle, "gptq_v2")
    assert torch.equal(loaded("v2", middle, "gptq"), expected)
    assert torch.equal(loaded("v1", middle - OLD_OFFSETS if bits == 3 else less, "GPTQ_V2"), expected)
    with pytest.raises(InputError, match="zero-points are all 1"):
        loaded("wrong", packed_zeros([1] * 32, bits), "gptq_v2")


@pytest.mark.parametrize(("name", "kind"), [("fp4", "FP4"), ("nf4-across-rows", "NF4")])
def test_what_no_layout_holds_is_quantized_again_and_says_so(tmp_path, name, kind):
    expected = published(tmp_path, name)
    assert any(f"2 matrices are quantized from {kind} to 6 bits" in line for line in snugfit.plan(tmp_path).advice)
    assert worst_error(snugfit.load(tmp_path, bits="none"), expected) < 2e-7
    with pytest.warns(
        UserWarning, match=rf"2 matrices were quantized from {kind} to 6 bits. Their values moved by [12]"
    ):
        assert worst_error(snugfit.load(tmp_path), expected) < 0.03


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_permuted_columns_decode_stream_and_pass_gradients(tmp_path, dtype):
    expected = published(tmp_path, "gptq-4-act-order")
    model, error = snugfit.load(tmp_path, dtype=dtype, **SMALL), 0.01 if dtype == "float32" else 0.05
    assert model.snugfit_plan.native
    assert relative_error(resident := generated_logits(model), generated_logits(expected)) < error
    for page_cache in (True, False):
        streamed = load_with(tmp_path, "streamed", dtype=dtype, page_cache=page_cache, **SMALL)
        assert torch.equal(generated_logits(streamed), resident)
    x = torch.randn(5, 128).to(model.dtype)
    inputs = [x.clone().requires_grad_(), x.float().requires_grad_()]
    for each, own in zip((model, expected), inputs, strict=True):
        each.get_submodule(DOWN)(own).square().sum().backward()
    assert relative_error(inputs[0].grad, inputs[1].grad) < 2 * error


def compressed(folder, family, weights, format):
    """By compressed-tensors itself, with each expert as the linear layers that checkpoints have."""
    model = save_tiny(folder, family, intermediate_size=128).requires_grad_(False)
    tensors, layers = load_file(folder / "model.safetensors"), torch.nn.ModuleDict()
    names = [name for name, each in tensors.items() if "layers." in name and each.dim() == 2 and len(each) >= 32]
    for index, name in enumerate(names):
        layers[str(index)] = torch.nn.Linear(*tensors[name].shape[::-1], bias=False)
    config = QuantizationConfig(config_groups={"all": {"targets": ["Linear"], "weights": weights}}, format=format)
    apply_quantization_config(layers, config)
    args, dense = config.config_groups["all"].weights, dict(tensors)
    for name, layer in zip(names, layers.values(), strict=True):
        layer.weight.data = weight = tensors.pop(name)
        groups = weight.view(len(weight), -1, args.group_size or weight.shape[1])
        overall = generate_gparam(weight.min(), weight.max()) if "nvfp4" in format else None
        scales, zeros = calculate_qparams(groups.amin(2), groups.amax(2), args, overall)
        scales = scales.half().float()
        layer.weight_scale.data, layer.weight_zero_point.data = scales, zeros
        if overall is not None:
            layer.weight_global_scale.data = overall
        dense[name] = fake_quantize(weight, scales, zeros, args, global_scale=overall)
    ModelCompressor.from_pretrained_model(layers, quantization_format=format).compress_model(layers)
    for name, layer in zip(names, layers.values(), strict=True):
        tensors |= {name.removesuffix("weight") + leaf: each for leaf, each in layer.state_dict().items()}
    save_file(dense, folder / "model.safetensors", {"format": "pt"})
    expected = type(model).from_pretrained(folder)
    save_file(tensors, folder / "model.safetensors")
    edit_json(folder / "config.json", quantization_config=config.model_dump(mode="json"))
    return expected


FP4 = {"num_bits": 4, "type": "float"}
NVFP4 = FP4 | {"strategy": "tensor_group", "group_size": 16, "scale_dtype": torch.float8_e4m3fn}


@pytest.mark.sample(2)
@pytest.mark.parametrize(
    ("family", "weights", "format", "rounding"),
    [
        ("llama", {"num_bits": 4, "group_size": 32}, "pack-quantized", 0),
        ("llama", {"num_bits": 3, "group_size": 64, "symmetric": False}, "pack-quantized", 0),
        ("llama", {"num_bits": 8, "strategy": "channel"}, "int-quantized", 0),
        ("llama", FP4 | {"group_size": 32, "scale_dtype": torch.uint8}, "mxfp4-pack-quantized", 0),
        ("mixtral", {"num_bits": 4, "group_size": 32, "symmetric": False}, "pack-quantized", 0),
        ("mixtral", NVFP4, "nvfp4-pack-quantized", 5e-4),  # an expert's halves have scales of their own
    ],
    ids=lambda value: value if isinstance(value, str) else None,
)
def test_compressed_tensors_keeps_its_values(tmp_path, family, weights, format, rounding):
    expected = compressed(tmp_path, family, weights, format)
    model = snugfit.load(tmp_path, **SMALL)
    assert model.snugfit_plan.bits == weights["num_bits"]
    assert worst_error(model, expected) <= rounding
    assert relative_error(logits(model), logits(expected)) < 0.1


def test_bits_choose_between_the_checkpoints_codes_and_a_second_rounding(tmp_path):
    published(source := tmp_path / "source", "gptq-8")

    def chosen(**options):
        return (plan := snugfit.plan(source, **options)).kept, plan.bits

    assert [chosen(bits=bits) for bits in ("auto", "keep", 8, 4, "none")] == [
        *[("keep", 8)] * 2,
        ("keep-8", 8),
        ("", 4),
        ("", None),
    ]
    assert chosen(method="rtn") == ("", 8)
    assert "a second time" in snugfit.plan(source, bits=4).advice[0]
    with pytest.raises(InputError, match="quantizes nothing"):
        chosen(bits="keep", method="rtn")
    stored = snugfit.quantize(source, tmp_path / "stored").path
    assert read_manifest(stored).settings["method"] == "keep"
    assert torch.equal(*(logits(snugfit.load(each, **SMALL), token_ids()) for each in (source, stored)))


def test_a_dense_checkpoint_has_no_codes_to_keep(llama):
    with pytest.raises(InputError, match="no quantized codes"):
        snugfit.plan(llama, bits="keep")


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("gptq-4", lambda own: {f"{DOWN}.bias": torch.ones(64)}, "down_proj.bias, which its config leaves out"),
        ("gptq-4", lambda own: {f"{DOWN}.scales": own[f"{DOWN}.scales"][:2]}, "do not match"),
        ("gptq-4", lambda own: {f"{DOWN}.scales": own[f"{DOWN}.scales"] * torch.inf}, "not finite"),
        ("gptq-4", lambda own: {f"{DOWN}.g_idx": own[f"{DOWN}.g_idx"] + 1}, "has no scale"),
        ("gptq-4", lambda own: {f"{DOWN}.g_idx": own[f"{DOWN}.g_idx"].clamp(max=2)}, "not as its config describes"),
        ("awq", lambda own: {f"{DOWN}.qweight": own[f"{DOWN}.qweight"].view(64, 16)}, "gemm layout"),
        ("nvfp4", lambda own: {f"{DOWN}.pre_quant_scale": torch.ones(128)}, "pre_quant_scale"),
    ],
)
def test_a_layer_that_would_be_misread_is_refused(tmp_path, name, change, message):
    published(tmp_path, name, change)
    with pytest.raises(InputError, match=message):
        snugfit.load(tmp_path)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "awq", "version": "gemv"}, "awq as gemv"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "gptq as marlin"),
        ({"quant_method": "compressed-tensors", "transform_config": {"config_groups": {}}}, "with transforms"),
        ({"quant_method": "aqlm"}, "with aqlm"),
    ],
)
def test_plan_refuses_a_variant_that_cannot_be_read(tmp_path, settings, named):
    save_tiny(tmp_path)
    edit_json(tmp_path / "config.json", quantization_config=settings)
    with pytest.raises(InputError, match=named):
        snugfit.plan(tmp_path)


def test_settings_are_found_in_a_file_of_their_own(tmp_path):
    expected = published(tmp_path, "nvfp4")
    edit_json(tmp_path / "config.json", quantization_config=None)
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    assert snugfit.plan(tmp_path).kept
    assert worst_error(snugfit.load(tmp_path), expected) < 1e-6


@pytest.mark.full
@pytest.mark.parametrize("mesh", [("--tp", 2), ("--pp", 2)], ids=str)
@pytest.mark.parametrize("name", ["gptq-4-act-order", "awq"])
def test_ranks_share_a_checkpoint_that_keeps_its_codes(tmp_path, name, mesh):
    published(tmp_path, name)
    line = command("run", tmp_path, "--prompt", "Hi", "--temperature", 0, "--max-new-tokens", 6, "--json", *mesh)
    found = json.loads(subprocess.check_output(line, timeout=300))
    assert found["plan"]["kept"]
    assert found["token_ids"] == snugfit.Engine(tmp_path).chat("Hi", temperature=0, max_new_tokens=6).token_ids
