import pytest
import torch
from checks import logits
from tiny import save_tiny, tiny_model, tiny_tokenizer
from torch.nn.functional import cross_entropy, kl_div
from transformers import AutoTokenizer

import snugfit
from snugfit.io.text import TextFile
from snugfit.jobs import evaluation
from snugfit.modeling.tokenizer import encode_long

TEXT = "The naïve fox jumps over the lazy dog, again and again.\n" * 12


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")
    return tmp_path / "text.txt"


def predictions(model, context):
    windows = torch.tensor(tiny_tokenizer().encode(TEXT)).split(context)
    found = torch.cat([logits(model, window[None])[0, :-1] for window in windows])
    return found.log_softmax(-1), torch.cat([window[1:] for window in windows])


@pytest.mark.parametrize("spill_bytes", [2**30, 1], ids=["one turn", "a turn for each window"])
def test_figures_equal_a_plain_computation(cli, llama, stored, text, monkeypatch, spill_bytes):
    monkeypatch.setattr(evaluation, "SPILL_BYTES", spill_bytes)
    (own, targets), (true, _) = predictions(snugfit.load(stored), 200), predictions(tiny_model("llama"), 200)
    result = cli("eval", stored, "--text", text, "--reference", llama, "--context", 200, "--json").json
    assert result["tokens"] == len(targets)
    assert result["perplexity"] == pytest.approx(float(cross_entropy(own, targets).exp()), rel=1e-3)
    assert result["reference_perplexity"] == pytest.approx(float(cross_entropy(true, targets).exp()), rel=1e-4)
    assert result["kl"] == pytest.approx(float(kl_div(own, true, reduction="batchmean", log_target=True)), rel=0.01)
    assert result["top1_agreement"] == pytest.approx(float((own.argmax(1) == true.argmax(1)).float().mean()), abs=0.01)


@pytest.mark.parametrize("family", ["llama", "mamba", "gemma2"])
def test_windows_longer_than_one_pass(tmp_path, text, family):
    model = save_tiny(tmp_path / "model", family, max_position_embeddings=1024)
    result = snugfit.evaluate(tmp_path / "model", text, context=600)
    assert result.perplexity == pytest.approx(float(cross_entropy(*predictions(model, 600)).exp()), rel=1e-5)
    assert result.kl is None


def test_a_file_from_windows_scores_the_same(llama, text):
    clean = snugfit.evaluate(llama, text).perplexity
    for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "cp1252"):
        text.write_text(TEXT, encoding=encoding, newline="\r\n")
        assert snugfit.evaluate(llama, text).perplexity == clean


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "too short"),
        (b"a line of text that has a stray NUL\0", "not a text"),
        (bytes(range(256)) + b"\0\0", "text"),
    ],
)
def test_unusable_text(llama, text, content, cause):
    text.write_bytes(content)
    with pytest.raises(snugfit.InputError, match=cause):
        snugfit.evaluate(llama, text)


def test_a_long_text_is_tokenized_as_if_whole(text):
    content = "It's  a naïve 🦊,\n\n  isn't it? 12345 " * 2000
    text.write_text(content, encoding="utf-16", newline="\r\n")
    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
    runs = list(encode_long(tokenizer, TextFile(text, 2**20).pieces()))
    assert len(runs) > 4
    assert [token for run in runs for token in run] == tokenizer.encode(content)


def test_a_reference_with_another_vocabulary(llama, text, tmp_path):
    save_tiny(tmp_path / "other", vocab_size=320)
    with pytest.raises(snugfit.InputError, match="different vocabularies"):
        snugfit.evaluate(llama, text, reference=tmp_path / "other")
