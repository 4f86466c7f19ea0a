"""The chat on a pseudo-terminal, its Markdown, and how `run` takes a prompt."""

import fcntl
import io
import json
import os
import pty
import select
import struct
import subprocess
import sys
import termios
import time

import pyte
import pytest
from checks import command
from tiny import save_tiny

import snugfit
from snugfit.cli import markdown
from snugfit.loading.growth import grown
from snugfit.loading.planning import plan_here
from snugfit.spec.options import parse_options

UP, CTRL_C, CTRL_D, ALT_ENTER = "\x1b[A", "\x03", "\x04", "\x1b\r"


class Terminal:
    def __init__(self, folder, *arguments):
        self._screen, self._seen = pyte.Screen(100, 2000), 0
        self._stream, (self._keyboard, line) = pyte.ByteStream(self._screen), pty.openpty()
        fcntl.ioctl(line, termios.TIOCSWINSZ, struct.pack("4H", 40, 100, 0, 0))
        environment = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
        streams = {"stdin": line, "stdout": line, "stderr": line}
        # setsid makes it the controlling terminal, so that Ctrl-C is a signal.
        self.process = subprocess.Popen(["setsid", "-c", *command(*arguments)], cwd=folder, env=environment, **streams)
        self._line = line

    def type(self, keys, expected="", prompt=True):
        """Waits until the screen has `expected`, and then for the next prompt."""
        os.write(self._keyboard, keys.encode())
        deadline = time.monotonic() + 120
        while True:
            if select.select([self._keyboard], [], [], 0.02)[0]:
                self._stream.feed(os.read(self._keyboard, 2**16))
            rows, row = self._screen.buffer, self._screen.cursor.y
            lines = ["".join(rows[y][x].data for x in range(100)).rstrip() for y in range(self._seen, row + 1)]
            ready = len(lines) > 1 and lines[-1] == ">" and not termios.tcgetattr(self._line)[3] & termios.ICANON
            if expected in "\n".join(lines) and (ready if prompt else len(lines) > 2):
                self._seen = row
                return "\n".join(lines)
            assert time.monotonic() < deadline, lines
            assert self.process.poll() is None, lines


def test_a_chat_on_a_terminal(tmp_path):
    save_tiny(tmp_path / "model", max_position_embeddings=4096)
    (tmp_path / "notes.txt").write_text("Mine.")
    chat = Terminal(tmp_path, "run", "model", "--max-new-tokens", 8, "--ignore-eos", "--temperature", 1, "--seed", 0)

    def saved():
        chat.type("/save a.json\r", "Saved")
        return [(each["role"], each["content"]) for each in json.loads((tmp_path / "a.json").read_text())["messages"]]

    try:
        assert "context 4,096" in chat.type("", "/help lists")
        chat.type("/help\r", "/retry")
        chat.type("/retry\r", "no message")
        chat.type("/sistem\r", "not a command")
        chat.type("/system Be brief.\r", "Be brief.")
        chat.type(f"never sent{CTRL_C}")
        chat.type("\x1b[200~one\r\r/two\x1b[201~!\r")
        chat.type(f"{UP}{ALT_ENTER}thre\x1b[D\x1b[Ce\r")
        before = saved()
        assert before[:2] + before[3:4] == [
            ("system", "Be brief."),
            ("user", "one\n\n/two!"),
            ("user", "one\n\n/two!\nthree"),
        ]
        chat.type("/stats\r", "cached")
        chat.type("/retry\r")
        assert (after := saved())[:4] == before[:4]
        assert (len(after), after[4] != before[4]) == (5, True)
        chat.type("/save notes.txt\r", "exists already")
        chat.type("/load notes.txt\r", "not valid JSON")
        (tmp_path / "b.json").write_text((tmp_path / "a.json").read_text(), "utf-8-sig")
        chat.type("/clear\r", "forgotten")
        assert saved() == after[:1]
        chat.type("/load b.json\r", "Loaded 5")
        assert saved() == after
        os.write(chat._keyboard, CTRL_D.encode())
        assert chat.process.wait(60) == 0
    finally:
        chat.process.kill()
    assert (tmp_path / "notes.txt").read_text() == "Mine."


@pytest.mark.full
def test_ctrl_c_stops_an_answer_and_the_chat_goes_on(tmp_path):
    save_tiny(tmp_path / "model", max_position_embeddings=2**16)
    chat = Terminal(tmp_path, "run", "model", "--ignore-eos", "--temperature", 5, "--context", 2**16)
    try:
        chat.type("", "/help lists")
        chat.type("a\r", prompt=False)
        assert "is full" not in chat.type(CTRL_C)
        chat.type("/stats\r", "answer")
    finally:
        chat.process.kill()


def rendered(monkeypatch, pieces):
    """The screen's lines, and all that was written to it."""
    monkeypatch.setattr(markdown, "LEAST_SECONDS", 0)
    monkeypatch.setattr(markdown, "TIME_SHARE", 0)
    for name, value in {
        "TTY_COMPATIBLE": "1",
        "TTY_INTERACTIVE": "1",
        "TERM": "xterm",
        "COLUMNS": "60",
        "LINES": "8",
    }.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(sys, "stdout", out := io.StringIO())
    with markdown.streaming_markdown() as add:
        for piece in pieces:
            add(piece)
    pyte.Stream(screen := pyte.Screen(60, 80)).feed(out.getvalue().replace("\n", "\r\n"))
    return "\n".join(line.rstrip() for line in screen.display).strip(), out.getvalue()


def test_markdown_that_streams_ends_as_the_whole_would(monkeypatch):
    code = "".join(f"x = {n}\n" for n in range(12))
    text = f"# Title\n**Bold** List<T>\nnext line\n\n1. a\n\n2. b\n\n```python\n{code}```\n"
    text += "| a | b |\n|---|---|\n| 1 | 2 |\n\nEnd"
    (whole, written), (streamed, _) = rendered(monkeypatch, [text]), rendered(monkeypatch, text)
    assert streamed.split() == whole.split()
    assert "Bold List<T>\nnext line" in streamed
    assert "\x1b[1mBold" in written


def test_markdown_holds_no_escape_of_the_models(monkeypatch):
    text = (
        "\x1b]0;a\x07 &#27;]0;b&#7; &#x9b;5m [link](http://localhost/\x1b[5m) <http://localhost/%1b]0;c%07> `\x1b[5m`"
    )
    shown, written = rendered(monkeypatch, text)
    assert not any(escape in written for escape in ("\x1b]", "\x07", "\x1b[5m", "\x9b"))
    assert "\\x1b]0;a" in shown


def test_piped_input_joins_a_positional_prompt_and_the_context_grows_for_it(cli, tmp_path, monkeypatch):
    save_tiny(model := tmp_path / "model", max_position_embeddings=2**14)
    text, options = "Grüße aus Köln\n" * 150 + "end", ("--json", "--max-new-tokens", 4, "--temperature", 0)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(f"{text}\n".replace("\n", "\r\n").encode("utf-16"))))
    found, expected = (
        cli("run", model, *each, *options).json for each in (["Sum up"], ["--prompt", f"Sum up\n\n{text}"])
    )
    assert (found["token_ids"], found["prompt_tokens"]) == (expected["token_ids"], expected["prompt_tokens"])
    assert found["plan"]["context"] == 3072
    assert cli("run", model, "--prompt", "a", *options).json["plan"]["context"] == 2048
    assert cli("run", model, "a", "--prompt", "b").code == 2


def test_growing_takes_what_is_left_and_costs_no_bits(tmp_path):
    save_tiny(tmp_path, max_position_embeddings=2**20, num_hidden_layers=2)
    limit = snugfit.plan(tmp_path).peak_bytes + 100 * 2**20
    planned = plan_here(tmp_path, parse_options(memory=limit))
    plans = [planned.plan, grown(planned).plan, grown(planned, batch=True).plan]
    assert {(plan.fits, plan.bits, plan.disk_bytes) for plan in plans} == {(True, None, 0)}
    assert plans[0].workload.context < plans[2].workload.context < plans[1].workload.context < 2**20
    assert plans[2].workload.batch > 1
    fixed = plan_here(tmp_path, parse_options(memory=limit, context=512))
    assert grown(fixed) is fixed


def test_short_help_and_completion(cli):
    assert "--json-schema" in cli("run", "-h").out
    asked = os.environ | {
        "_SNUGFIT_COMPLETE": "complete_bash",
        "COMP_WORDS": "snugfit serve m --api",
        "COMP_CWORD": "3",
    }
    assert subprocess.run(command(), env=asked, capture_output=True, text=True).stdout.split() == ["--api-key"]
