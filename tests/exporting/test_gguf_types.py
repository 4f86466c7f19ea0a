"""llama.cpp's K and IQ4 types, judged by the gguf library and by llama.cpp's own programs."""

import gguf
import pytest
import torch
from checks import logits, relative_error
from exports import as_stock, export, llama_cpp, llama_cpp_predictions, needs_llama_cpp, save_adapter
from tiny import save_tiny

import snugfit
from snugfit import InputError
from snugfit.exporting import gguf_blocks, mixes
from snugfit.formats.gguf.blocks import decode
from snugfit.modeling.source import open_source
from snugfit.quant.ranges import search_grid
from snugfit.quantizing import pipeline
from snugfit.quantizing.calibration import BUILT_IN
from snugfit.spec.gguf_types import MIXES, TYPES, mixed_types

WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}
QUICK = {"method": "default"}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Its MLP's output has rows that 256 does not divide."""
    save_tiny(folder := tmp_path_factory.mktemp("wide"), num_hidden_layers=1, **WIDE | {"intermediate_size": 96})
    return folder


def tensors(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


def error_in_llama_cpp(path, model):
    ids, found = llama_cpp_predictions(path, BUILT_IN.read_text(encoding="utf-8")[:400], 64)
    expected = logits(model, ids)[0, 32:-1]
    return relative_error(found - found.mean(-1, keepdim=True), expected - expected.mean(-1, keepdim=True))


@pytest.mark.parametrize("name", TYPES)
def test_blocks_decode_to_the_very_grid(name):
    torch.manual_seed(0)
    weight, scheme = torch.randn(9, 512) * torch.randn(32).exp().repeat_interleave(16), TYPES[name]
    grid = search_grid(weight, torch.ones(512), scheme)
    if name == "MXFP4":  # which is written only with the scales that it was read with
        grid = decode(torch.tensor(gguf.quantize(weight.numpy(), gguf.GGMLQuantizationType.MXFP4)), name, 512)
        weight = grid.dequantize(scheme)
    found = torch.tensor(gguf.dequantize(gguf_blocks.encode(grid, scheme).numpy(), gguf.GGMLQuantizationType[name]))
    assert torch.equal(found, grid.dequantize(scheme))
    assert relative_error(found, weight) < 1.7 / 2**scheme.bits


@pytest.mark.sample(2)
@needs_llama_cpp
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", WIDE | {"num_hidden_layers": 16, "num_key_value_heads": 1}),
        ("mixtral", WIDE | {"num_local_experts": 8, "sliding_window": None, "num_hidden_layers": 2}),
        ("gpt2", {"n_embd": 256, "n_inner": 256, "n_layer": 8}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_matrix_gets_the_type_that_llama_quantize_gives_it(tmp_path, family, changes):
    save_tiny(tmp_path / "in", family, **changes)
    dense, anatomy = snugfit.export(tmp_path / "in", tmp_path / "dense.gguf").path, open_source(tmp_path / "in").anatomy
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GPT2 if family == "gpt2" else gguf.MODEL_ARCH.LLAMA, 16)
    for mix in MIXES:
        # With an importance matrix, IQ4_XS gives the first layers nothing extra.
        plain = ("--tensor-type", "ffn_down=iq4_xs") if mix == "IQ4_XS" else ()
        llama_cpp("llama-quantize", *plain, dense, tmp_path / "theirs.gguf", mix)
        theirs = {name: tensor.tensor_type.name for name, tensor in tensors(tmp_path / "theirs.gguf").items()}
        ours = {names.get_name(name, [".weight"]): kind for name, kind in mixed_types(mix, anatomy).items()}
        shared = ours.keys() & theirs.keys()
        assert len(shared) > 4 * len(anatomy.blocks)
        assert {name: ours[name] for name in shared} == {name: theirs[name] for name in shared}, mix


@pytest.mark.sample(2)
@needs_llama_cpp
@pytest.mark.parametrize("mix", MIXES)
def test_llama_cpp_runs_each_mix_closer_to_the_original_than_its_own(wide, tmp_path, mix):
    result = export(wide, tmp_path / "ours.gguf", type=mix.lower(), **QUICK)
    assert {change.action for change in result.changes} == {"quantized"}
    assert gguf.GGUFReader(result.path).fields["general.file_type"].contents() == gguf.LlamaFileType[f"MOSTLY_{mix}"]
    assert [path.name for path in tmp_path.iterdir()] == ["ours.gguf"]
    llama_cpp("llama-quantize", snugfit.export(wide, tmp_path / "dense.gguf").path, tmp_path / "theirs.gguf", mix)
    ours, theirs = (error_in_llama_cpp(tmp_path / f"{n}.gguf", as_stock(wide, wide)) for n in ("ours", "theirs"))
    assert ours < theirs


def test_a_model_quantized_for_a_mix_runs_and_exports_exactly(wide, tmp_path):
    stored = snugfit.quantize(wide, tmp_path / "stored", target="Q4_K_M").path
    assert relative_error(logits(snugfit.load(stored)), logits(as_stock(wide, stored))) < 0.03
    result = snugfit.export(stored, tmp_path / "kept.gguf")
    assert result.exact
    kept, direct = tensors(result.path), tensors(export(wide, tmp_path / "direct.gguf", type="Q4_K_M", **QUICK).path)
    assert {each.tensor_type.name for each in kept.values()} == {"F32", "Q4_K", "Q6_K", "Q8_0"}
    assert all((each.data == direct[name].data).all() for name, each in kept.items())
    assert not export(stored, tmp_path / "other.gguf", bits=8).exact


@needs_llama_cpp
def test_an_adapter_is_merged_before_the_mix_is_solved(wide, tmp_path):
    adapter = save_adapter(wide, tmp_path / "adapter")
    path = export(wide, tmp_path / "out.gguf", type="Q6_K", adapter=adapter, **QUICK).path
    merged = as_stock(wide, export(wide, tmp_path / "merged", "hf", adapter=adapter).path)
    assert 3 * error_in_llama_cpp(path, merged) < error_in_llama_cpp(path, as_stock(wide, wide))


def test_an_interrupted_export_keeps_the_blocks_that_it_solved(llama, tmp_path, monkeypatch):
    solved, write_unit = [], pipeline.write_unit

    def interrupted(path, *arguments):
        solved.append(path.name)
        if len(solved) == 3:
            raise KeyboardInterrupt
        return write_unit(path, *arguments)

    monkeypatch.setattr(pipeline, "write_unit", interrupted)
    with pytest.raises(KeyboardInterrupt):
        export(llama, tmp_path / "out.gguf", type="IQ4_XS", **QUICK)
    export(llama, tmp_path / "out.gguf", type="IQ4_XS", **QUICK)
    assert [int(name[12]) for name in solved] == [0, 1, 2, 2, 3, 4]
    assert [path.name for path in tmp_path.iterdir()] == ["out.gguf"]


def test_an_export_whose_solver_does_not_fit_leaves_nothing(llama, tmp_path, monkeypatch):
    monkeypatch.setattr("snugfit.jobs.quantization.quantize_peak", lambda *_: 2**60)
    with pytest.raises(snugfit.DoesNotFitError):
        export(llama, tmp_path / "out.gguf", type="Q4_K_M", method="best")
    assert not list(tmp_path.iterdir())


def test_a_stored_model_is_rounded_again_and_that_is_said(stored, tmp_path, monkeypatch):
    monkeypatch.setattr(mixes, "quantize_peak", lambda *_, **__: 2**60)
    result = export(stored, tmp_path / "out.gguf", type="Q5_K_M")
    assert "requantized" in {change.action for change in result.changes}
    assert any("a second time" in note for note in result.notes)
    assert any("needs more memory" in note for note in result.notes)
    with pytest.raises(InputError, match="other settings"):
        export(stored, tmp_path / "out.gguf", type="Q4_K_M")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"type": "Q4_K_XL"}, "Q4_K_M"),
        ({"type": "Q4_K_M", "bits": 4}, "Leave out --bits"),
        ({"type": "Q4_K_M", "format": "hf"}, "takes --format gguf"),
        ({"type": "Q4_K_M", "method": "rtn"}, "best"),
        ({"type": "Q4_K_M", "target": "vllm"}, "not both"),
        ({"format": "gguf", "method": "best"}, "needs --type"),
        ({}, "Give --format"),
    ],
)
def test_bad_options_write_nothing(llama, tmp_path, options, cause):
    with pytest.raises(InputError, match=cause):
        snugfit.export(llama, tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())
