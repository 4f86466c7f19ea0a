"""transformers' private names still mean what snugfit takes them to."""

import pytest
import torch
from tiny import tiny_model, token_ids

from snugfit.modeling import compat


@pytest.fixture(scope="module")
def model():
    return tiny_model("llama")


@pytest.mark.parametrize("name", [compat.PREPARE_CACHE, compat.PREPARE_LENGTH, compat.PREFILL])
def test_generate_calls_the_methods_that_the_guard_wraps(model, name, monkeypatch):
    calls, stock = [], compat.stock_method(model, name)
    monkeypatch.setitem(vars(model), name, lambda *args, **kwargs: calls.append(1) or stock(*args, **kwargs))
    model.generate(token_ids(), max_new_tokens=2)
    assert calls == [1]


def test_a_loop_of_its_parts_gives_the_tokens_of_generate(model):
    settings, ids = {"repetition_penalty": 3.0, "do_sample": False, "eos_token_id": None}, token_ids()
    expected = model.generate(ids, max_new_tokens=5, **settings)
    process = compat.logits_processors(model, compat.merged_generation_config(model, **settings), ids)
    keywords = compat.generation_inputs(model, ids.shape[1])
    for step in range(5):
        output = model(**model.prepare_inputs_for_generation(ids, next_sequence_length=1 if step else None, **keywords))
        keywords = compat.next_generation_inputs(model, output, keywords)
        ids = torch.cat([ids, process(ids, output.logits[:, -1]).argmax(-1, keepdim=True)], dim=1)
    assert len(process) == 1
    assert torch.equal(ids, expected)


def test_a_custom_loop_sees_the_masks_length_and_can_fall_back(model):
    def loop(model, input_ids, logits_processor, stopping_criteria, generation_config, **inputs):
        assert compat.mask_length(generation_config, inputs.get("attention_mask")) == input_ids.shape[1]
        return compat.stock_sample(model, input_ids, logits_processor, stopping_criteria, generation_config, **inputs)

    options = {"max_new_tokens": 3, "do_sample": False}
    assert torch.equal(*(model.generate(token_ids(), custom_generate=each, **options) for each in (loop, None)))


def test_what_a_model_says_of_itself(model):
    assert compat.attention_implementation(model.config) == model.config._attn_implementation == "sdpa"
    assert compat.decode_special_floats({"limit": {"__float__": "Infinity"}}) == {"limit": torch.inf}
    assert compat.takes_padding(model)
    assert compat.supports_dynamic_cache(model)
    assert compat.float32_patterns(model, torch.float16) == []
    assert any("norm" in pattern for pattern in compat.float32_patterns(tiny_model("gpt_oss"), torch.float16))
