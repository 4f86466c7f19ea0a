"""What `best` adds: layers that undo the errors in the residual stream."""

from unittest import mock

import pytest
from checks import contents, dense_state, logits, relative_error
from tiny import save_tiny, tiny_tokenizer
from torch import tensor

import snugfit
from snugfit.quant import solver
from snugfit.quantizing import host_products
from snugfit.quantizing.calibration import BUILT_IN
from snugfit.quantizing.correction import ErrorCorrection


@pytest.fixture
def text(tmp_path):
    (path := tmp_path / "text.txt").write_text(BUILT_IN.read_text(encoding="utf-8")[:3000], encoding="utf-8")
    return path


@pytest.mark.sample(2)
@pytest.mark.parametrize(
    ("family", "changes", "layers"),
    [
        ("llama", {}, {"o_proj": 1, "down_proj": 1}),
        ("gpt2", {}, {"c_proj": 1}),
        ("gpt_neox", {}, {"dense": 1, "dense_4h_to_h": 1}),
        ("granitemoe", {"residual_multiplier": 0.25}, {"o_proj": 0.25}),
        ("qwen2_moe", {}, {"o_proj": 1}),  # a gate follows its shared expert
        ("gemma2", {}, {}),  # and here a norm follows each part
        ("opt", {"do_layer_norm_before": False}, {}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_only_layers_that_add_to_the_residual_stream_correct_it(tmp_path, text, family, changes, layers):
    original, found, observe = (
        save_tiny(tmp_path / "in", family, num_hidden_layers=2, **changes),
        {},
        ErrorCorrection.observe,
    )

    def watching(self, param, path):
        found[param.name.split(".")[-2]] = self._scales[param.name]
        return observe(self, param, path)

    with mock.patch.object(ErrorCorrection, "observe", watching):
        path = snugfit.quantize(tmp_path / "in", tmp_path / "out", bits=5, method="best", calibration=text).path
    assert found == pytest.approx(layers, rel=0.02)
    assert relative_error(logits(snugfit.load(path)), logits(original)) < 0.25


def test_a_wide_norm_with_even_gains_is_not_taken_for_a_plain_sum(tmp_path, text):
    model = save_tiny(tmp_path / "in", "gemma2", num_hidden_layers=1, hidden_size=768)
    for name, gains in model.named_parameters():
        gains.data *= "norm" not in name  # Gemma multiplies by 1 plus these
    model.save_pretrained(tmp_path / "in")
    with mock.patch.object(ErrorCorrection, "observe") as observe:
        snugfit.quantize(tmp_path / "in", tmp_path / "out", method="best", calibration=text)
    observe.assert_not_called()


def test_correcting_lowers_the_error_on_other_text(llama, tmp_path, text, monkeypatch):
    ids = tensor([tiny_tokenizer()(BUILT_IN.read_text(encoding="utf-8")[5000:5250]).input_ids[:200]])
    expected, errors = logits(snugfit.load(llama, bits="none"), ids), []
    for share in (0, solver.CORRECTED_SHARE):
        monkeypatch.setattr(solver, "CORRECTED_SHARE", share)
        path = snugfit.quantize(llama, tmp_path / str(share), bits=3, method="best", calibration=text).path
        errors.append(relative_error(logits(snugfit.load(path), ids), expected))
    assert errors[1] < 0.9 * errors[0]


def test_massive_activations_do_not_draw_the_correction(tmp_path, text):
    """One token puts a value into the residual stream that is thousands of times the others, as attention sinks do."""
    model = save_tiny(tmp_path / "in", num_hidden_layers=3)
    mlp, token = model.model.layers[0].mlp, tiny_tokenizer()("z", add_special_tokens=False).input_ids[0]
    embedding, gains = model.model.embed_tokens.weight.data, model.model.layers[0].post_attention_layernorm.weight.data
    embedding[:, 0] = 0
    embedding[token, 0], gains[0] = 100, 1
    model.model.layers[0].self_attn.o_proj.weight.data[0] = 0
    for layer in (mlp.gate_proj, mlp.up_proj):
        layer.weight.data[0] = 0
        layer.weight.data[0, 0] = 10
    mlp.down_proj.weight.data[:, 0] = 0
    mlp.down_proj.weight.data[5, 0] = 3
    model.save_pretrained(tmp_path / "in")
    text.write_text(text.read_text().replace(". ", ". z"))
    found = dense_state(
        snugfit.load(snugfit.quantize(tmp_path / "in", tmp_path / "out", method="best", calibration=text).path)
    )
    assert (
        max(relative_error(found[name], weight) for name, weight in model.state_dict().items() if "o_proj" in name)
        < 0.5
    )


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_the_result_is_the_same_for_any_thread_count(tmp_path, text, monkeypatch, family):
    monkeypatch.setattr(host_products, "FEWEST_WEIGHTS", 1)
    monkeypatch.setattr(solver, "GPTQ_RUN_WEIGHTS", 1)
    save_tiny(tmp_path / "in", family, num_hidden_layers=2)
    options = {"method": "best", "calibration": text}
    one, three = (snugfit.quantize(tmp_path / "in", tmp_path / str(n), threads=n, **options).path for n in (1, 3))
    assert contents(one) == contents(three)
