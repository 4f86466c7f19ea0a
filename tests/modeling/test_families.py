import pytest
from checks import check_export, check_family, engine_logits, generated_logits, relative_error
from tiny import save_tiny, tiny_config

import snugfit

FAMILIES = "llama gemma3 phi3 gpt2 mamba qwen3_moe deepseek_v3 gpt_oss qwen3_next"
SIMILAR_FAMILIES = "mistral qwen2 qwen3 gemma2 opt bloom falcon gpt_neox granite mixtral jamba"


@pytest.mark.sample(4)
@pytest.mark.parametrize(
    "family", [*FAMILIES.split(), *(pytest.param(each, marks=pytest.mark.full) for each in SIMILAR_FAMILIES.split())]
)
def test_family_matches_the_dequantized_dense_model(family, tmp_path):
    report = check_family(family, tmp_path)
    assert all(param.scheme for param in report.params if "experts" in param.name and len(param.shape) == 3)
    assert all(param.reason for param in report.dense)
    assert sum(report.weights_by_bits.values()) > 0.85 * sum(param.count for param in report.params)


@pytest.mark.parametrize("family", ["git", "recurrent_gemma", "minimax", "falcon_h1"])
def test_a_sequence_is_unharmed_by_its_neighbours_in_an_unusual_family(family, tmp_path):
    save_tiny(tmp_path, family)
    model = snugfit.load(tmp_path, context=64, forward_tokens=8, batch=3)
    assert relative_error(engine_logits(model, neighbours=2), generated_logits(model)[:, 0]) < 1e-4


def test_a_text_model_that_is_found_by_its_outer_config_is_exported_with_it(tmp_path):
    check_family("mllama", tmp_path)
    check_export(tmp_path)


def test_another_kind_of_model_is_refused(tmp_path):
    tiny_config("vit").save_pretrained(tmp_path)
    with pytest.raises(snugfit.InputError, match="not a causal language model"):
        snugfit.plan(tmp_path)
