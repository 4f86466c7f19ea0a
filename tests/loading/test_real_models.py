"""Published models, each run in a process of its own so that its peak memory can be seen."""

import json
import subprocess

import pytest
from checks import command, logits
from exports import llama_cpp_predictions, llama_cpp_tokens, needs_llama_cpp
from tiny import save_tiny
from transformers import AutoTokenizer

import snugfit
from snugfit.quantizing.calibration import BUILT_IN
from snugfit.spec.sizes import MIB

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROSE = (
    "The harbour town wakes early. Before the sun is up, the fishing boats have left the shelter of the sea wall, "
    "and the baker on the corner has already taken the first loaves out of the oven. By eight the streets are full "
    "of children on their way to school, and by noon the boats are back with whatever the morning has given them."
)


def result_of(*arguments):
    return json.loads(subprocess.run(command(*arguments, "--json"), stdout=subprocess.PIPE, check=True).stdout)


def within_its_plan(result):
    (device,) = result["plan"]["devices"]
    return result["measured_peak_bytes"]["cpu"] <= device["peak_bytes"] <= device["limit_bytes"]


def test_smollm_answers_within_the_limit_resident_and_streamed():
    arguments = "run", SMOL, "--prompt", "What is the capital of France?", "--temperature", 0, "--context", 256
    cold = result_of(*arguments, "--bits", 4, "--max-new-tokens", 16)
    assert "Paris" in cold["text"]
    assert within_its_plan(cold)
    limit = sum(cold["plan"]["memory_bytes"].values()) - 52 * MIB
    streamed = result_of(*arguments, "--memory", limit, "--max-new-tokens", 16)
    assert streamed["plan"]["streamed_bytes_per_token"] > 0
    assert streamed["token_ids"] == cold["token_ids"]
    assert within_its_plan(streamed)
    options = "--memory", limit + 128 * MIB, "--bits", 4, "--no-page-cache", "--draft", SMOL, "--max-new-tokens", 16
    drafted = result_of(*arguments, *options)
    assert drafted["token_ids"] == cold["token_ids"]
    assert drafted["accepted_tokens"] > 0
    assert within_its_plan(drafted)


@pytest.mark.full
def test_gpt2_is_quantized_and_compared_in_less_memory_than_it_needs(tmp_path):
    (tmp_path / "text.txt").write_text(PROSE)
    report = result_of("quantize", "openai-community/gpt2", "-o", tmp_path / "out", "--memory", "768MiB")
    assert report["measured_peak_bytes"]["cpu"] <= report["planned_peak_bytes"]["cpu"] <= 768 * MIB
    assert report["bits_per_weight"] < 6
    options = "--text", tmp_path / "text.txt", "--reference", "openai-community/gpt2", "--memory", "768MiB"
    result = result_of("eval", tmp_path / "out", *options)
    assert result["measured_peak_bytes"]["cpu"] <= 768 * MIB
    assert 0 < result["kl"] < 0.08
    assert result["perplexity"] == pytest.approx(result["reference_perplexity"], rel=0.15)


@pytest.mark.full
def test_a_full_context_with_a_large_vocabulary_stays_within_the_plan(tmp_path):
    save_tiny(tmp_path / "model", vocab_size=150_000, head_dim=128, max_position_embeddings=8192, num_hidden_layers=8)
    result = result_of(
        "run", tmp_path / "model", "--prompt", "a" * 8150, "--context", 8192, "--top-p", 0.9, "--bits", 4
    )
    assert result["prompt_tokens"] > 8150
    assert within_its_plan(result)


def test_a_dense_head_is_not_copied_for_a_prompts_last_position():
    """Only processors with bfloat16 instructions would copy it, so test_load checks the cause everywhere."""
    arguments = "--prompt", "hi", "--context", 256, "--max-new-tokens", 4, "--bits", "none", "--dtype", "bfloat16"
    assert within_its_plan(result_of("run", SMOL, *arguments))


@needs_llama_cpp
@pytest.mark.full
@pytest.mark.parametrize("predictions", [False, True])
def test_smollm_goes_to_llama_cpp_within_the_limit(tmp_path, predictions):
    stored, path = tmp_path / "stored", tmp_path / "out.gguf"
    result_of("quantize", SMOL, "-o", stored, "--for", "gguf", "--method", "rtn")
    result = result_of("export", stored, "-o", path, "--format", "gguf", "--memory", "600MiB")
    assert result["exact"]
    assert result["measured_peak_bytes"]["cpu"] <= result["planned_peak_bytes"]["cpu"] <= 600 * MIB
    text = BUILT_IN.read_text(encoding="utf-8") + "<|im_start|>user\n  12  345<|im_end|>"
    assert llama_cpp_tokens(path, text) == AutoTokenizer.from_pretrained(SMOL)(text, verbose=False).input_ids
    if predictions:
        ids, theirs = llama_cpp_predictions(path, 3 * PROSE, 64)
        ours = logits(snugfit.load(stored, dtype="float32"), ids)[0, 32:-1].log_softmax(-1)
        assert (ours.exp() * (ours - theirs)).sum(-1).mean() < 0.01
