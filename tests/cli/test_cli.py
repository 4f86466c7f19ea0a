import io
import json
import os
import pty
import select
import subprocess
import sys

import pytest
import torch
from checks import command, edit_json
from tiny import save_tiny, tiny_model, tiny_tokenizer

from snugfit.cli import terminal

SHORT = "--max-new-tokens", 12, "--ignore-eos"


def stock_answer(model, messages):
    prompt = tiny_tokenizer().apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    ids = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=12, eos_token_id=None)
    return ids[0, len(prompt) :].tolist()


def test_help_imports_nothing_slow():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", *command("--help")[1:]], capture_output=True, text=True
    )
    assert all(verb in result.stdout for verb in ("run", "plan", "quantize", "eval", "cache"))
    assert "typer" in result.stderr
    assert " torch" not in result.stderr
    assert " asyncio" not in result.stderr


def test_plan(cli, llama, own):
    folder = own(llama)
    (folder / "model.safetensors").unlink()
    plan = cli("plan", folder, "--memory", "8GiB", "--bits", 4, "--json").json
    assert plan.keys() >= {"fits", "bits", "devices", "streamed_bytes_per_token", "tokens_per_second"}
    assert plan["devices"][0].keys() == {"name", "limit_bytes", "weight_bytes", "peak_bytes"}
    table = cli("plan", folder).out
    assert all(
        row in table for row in ("Weights", "KV cache", "Activations", "Logits", "Scratch", "Prefetch", "Runtime")
    )


def test_run_uses_the_chat_template_and_streams_the_same_text(cli, llama):
    arguments = "run", llama, "--prompt", "héllo", "--temperature", 0, *SHORT
    answer = cli(*arguments, "--json").json
    assert answer["token_ids"] == stock_answer(tiny_model("llama"), [{"role": "user", "content": "héllo"}])
    assert answer["text"] == tiny_tokenizer().decode(answer["token_ids"], skip_special_tokens=True)
    assert answer.keys() >= {"prefill_tokens_per_second", "decode_tokens_per_second", "plan", "measured_peak_bytes"}
    expected, plain = io.StringIO(), cli(*arguments)
    terminal.write(answer["text"] + "\n", expected)
    assert plain.out == expected.getvalue()
    assert "Peak memory" in plain.err
    assert cli(*arguments, "--raw", "--json").json["prompt_tokens"] == 6


def test_sampling_follows_the_seed(cli, llama):
    def tokens(*options):
        return cli("run", llama, "--prompt", "a", "--json", *SHORT, *options).json["token_ids"]

    assert tokens("--temperature", 1, "--seed", 1) == tokens("--temperature", 1, "--seed", 1)
    assert tokens("--temperature", 1, "--seed", 1) != tokens("--temperature", 1, "--seed", 2)
    assert tokens("--top-p", 1e-6) == tokens("--temperature", 0)


def test_an_answer_stops_at_the_stop_token_or_the_context(cli, llama, own):
    arguments = "run", (folder := own(llama)), "--prompt", "a", "--raw", "--context", 20, "--json"
    full = cli(*arguments, "--ignore-eos").json
    assert (len(full["token_ids"]), full["stop_reason"]) == (19, "context")
    edit_json(folder / "generation_config.json", eos_token_id=[full["token_ids"][0]])
    assert cli(*arguments).json["token_ids"] == full["token_ids"][:1]


@pytest.mark.sample(3)
@pytest.mark.parametrize("family", ["llama", "mistral", "mamba", "qwen3_next"])
def test_a_chat_remembers_earlier_turns(cli, tmp_path, monkeypatch, family):
    model, messages = save_tiny(tmp_path / "model", family), []
    monkeypatch.setattr(sys, "stdin", io.StringIO("\ufeffone\r\n\r\ntwo\nthree"))
    lines = cli("run", tmp_path / "model", "--json", *SHORT).out.splitlines()
    for question, answer in zip(["one", "two", "three"], map(json.loads, lines), strict=True):
        messages.append({"role": "user", "content": question})
        assert answer["token_ids"] == stock_answer(model, messages)
        messages.append({"role": "assistant", "content": answer["text"]})


def test_a_chat_on_a_terminal_survives_a_long_prompt_and_a_full_context(llama):
    keyboard, line = pty.openpty()
    os.write(keyboard, b"one\n" + b"x" * 99 + b"\ntwo\nthree\n\x04")
    arguments = command("run", llama, "--context", 64, "--json", *SHORT)
    result = subprocess.run(arguments, stdin=line, capture_output=True, text=True, timeout=120, check=True)
    os.close(keyboard)
    os.close(line)
    assert len(result.stdout.splitlines()) == 3
    assert "no room to answer" in result.stderr
    assert "oldest turns are forgotten" in result.stderr


def test_quantize_ends_with_a_report(cli, llama, tmp_path):
    report = cli("quantize", llama, "-o", tmp_path / "out", "--method", "hqq").out
    assert all(part in report for part in ("bits per weight", "Largest errors", "model.norm.weight", "not a matrix"))


@pytest.mark.parametrize(
    ("options", "code", "cause"),
    [
        (["--memory", "lots"], 2, "'lots' is not a size"),
        (["--memory", "100MiB"], 3, "over the limit of 100 MiB"),
        (["--bits", "7"], 2, "not a choice of bits"),
        (["--context", "4"], 2, "Give a larger context"),
        (["--context", "9999"], 2, "at most 256 tokens"),
        (["--temperature", "nan"], 2, "temperature"),
        (["--device", "tpu"], 2, "tpu"),
        (["--memory", "ram=1G"], 2, "ram cannot be used"),
        (["--device", "cuda"], 2, "cuda cannot be used"),
        (["--device", "cpu,cuda:0"], 2, "one kind of device"),
        (["--device", "cpu", "--memory", "npu:0=1GiB"], 2, "limit for npu:0"),
    ],
)
def test_errors_come_before_the_weights_are_needed(cli, llama, own, options, code, cause):
    folder = own(llama)
    (folder / "model.safetensors").unlink()
    result = cli("run", folder, "--prompt", "hello", *options)
    assert (result.code, result.out, result.err.count("error:")) == (code, "", 1)
    assert cause in result.err
    assert "Traceback" not in result.err


def test_an_unknown_model(cli, tmp_path):
    for model in ("HuggingFaceTB/no-such-model", tmp_path / "absent", tmp_path):
        result = cli("run", model, "--prompt", "hello")
        assert result.code == 2
        assert str(model) in result.err
    assert "Traceback" in cli("plan", tmp_path, "--verbose").err


def test_text_is_never_obeyed(capsys):
    terminal.show("[bold]\x1b]0;title\x07")
    assert capsys.readouterr().out == "[bold]\\x1b]0;title\\x07\n"


def test_names_and_data_reach_a_terminal_as_text(llama, tmp_path):
    """Through the plan's summary, notes, progress bars and an error."""
    hostile = "[blink]\x1b]0;title\x07[link=x]"
    (data := tmp_path / f"{hostile}.csv").write_text(f"{hostile},b\nHi,Yo\n")
    screen, line = pty.openpty()
    train = "train", llama, "--data", data, "--steps", 1, "-o", tmp_path / hostile
    shown = b""
    for options in ((), ("--columns", "text=b")):
        with subprocess.Popen(command(*train, *options), stdout=line, stderr=line) as process:
            while process.poll() is None or select.select([screen], [], [], 0)[0]:
                shown += os.read(screen, 2**16) if select.select([screen], [], [], 0.1)[0] else b""
    os.close(screen)
    os.close(line)
    assert b"Trained 1 steps" in shown
    assert shown.count(b"[blink]\\x1b]0;title\\x07[link=x]") > 3
    assert not any(escape in shown for escape in (b"\x1b]", b"\x07", b"\x1b[5m"))
