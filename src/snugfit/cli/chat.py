"""The chat on a terminal: its prompt and its commands."""

import json
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output import create_output

from snugfit.cli import terminal
from snugfit.cli.answers import Answers
from snugfit.cli.summary import summarize
from snugfit.data.messages import as_messages, linked
from snugfit.engine.chat import Conversation
from snugfit.engine.request import Reply, Request
from snugfit.io.atomic_write import writing
from snugfit.io.paths import user_path
from snugfit.io.text import TextFile, write_json
from snugfit.spec.errors import InputError, WriteError
from snugfit.spec.json_limits import check_nesting
from snugfit.spec.sizes import MIB

MAX_CHAT_BYTES = 4 * MIB
COMMANDS = {
    "/system": ("[TEXT]", "Set the system prompt, or show it. `/system none` removes it."),
    "/clear": ("", "Forget the conversation, but for the system prompt."),
    "/retry": ("", "Answer the last message again."),
    "/save": ("FILE", "Write the conversation as JSON."),
    "/load": ("FILE", "Go on with a conversation that was saved."),
    "/stats": ("", "Show the plan, and the last answer's speed and memory."),
    "/help": ("", "Show this."),
    "/exit": ("", "End the chat, as Ctrl-D does."),
}
KEYS = (
    "Alt-Enter starts a new line, and pasted lines are one message. Up and Ctrl-R find earlier ones.",
    "Ctrl-C clears the line, or stops an answer. Start a message with // to send it with one /.",
)


class Chat:
    def __init__(self, conversation: Conversation, answers: Answers) -> None:
        self._conversation, self._answers = conversation, answers
        self._last: Reply | None = None
        self._own_files: set[Path] = set()  # that it has saved or loaded, and so may replace

    def run(self) -> None:
        terminal.tell("/help lists the commands. Ctrl-D ends the chat.")
        read = _line_editor() if sys.stderr.isatty() else _plain_line
        while True:
            try:
                text = read()
            except KeyboardInterrupt:
                continue
            except EOFError:
                return
            if text.strip() == "/exit":
                return
            try:
                self._take(text)
            except (InputError, WriteError) as error:
                terminal.tell(f"error: {error}")

    def _take(self, text: str) -> None:
        word, rest = [*text.split(maxsplit=1), "", ""][:2]
        if word in COMMANDS:
            usage = COMMANDS[word][0]
            if (rest and not usage) or (usage == "FILE" and not rest):
                raise InputError(f"Use it as: {word} {usage}".strip())
            getattr(self, f"_{word[1:]}")(rest.strip())
        elif word.startswith("/") and word[1:].isalpha() and "\n" not in text:  # a path or pasted code is a message
            raise InputError(f"{word[:40]} is not a command. /help lists them.")
        elif word:
            self._answer(text[1:] if text.startswith("//") and "\n" not in text and text[2:3].isalpha() else text)

    def _answer(self, text: str, after: int | None = None) -> None:
        request = self._conversation.ask(text, after)
        with self._stopping(request):
            self._last = self._answers.show(self._conversation, request)
        terminal.tell("")

    @contextmanager
    def _stopping(self, request: Request) -> Iterator[None]:
        """Ctrl-C ends the answer after the step at hand, so the KV cache stays. With several ranks it ends the chat."""
        usual = signal.getsignal(signal.SIGINT)
        if self._conversation.controller.size == 1:
            signal.signal(signal.SIGINT, lambda *_: setattr(request.sequence, "cancelled", True))
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, usual)

    def _system(self, text: str) -> None:
        if text:
            self._conversation.system = None if text.lower() == "none" else text
        system = self._conversation.system
        terminal.tell(f"The system prompt is: {system}" if system else "There is no system prompt.")

    def _clear(self, _: str) -> None:
        self._conversation.replace(self._conversation.messages[: bool(self._conversation.system)])
        terminal.tell("The conversation is forgotten.")

    def _retry(self, _: str) -> None:
        turns = self._conversation.turns
        if not (asked := [index for index, turn in enumerate(turns) if turn["role"] == "user"]):
            raise InputError("There is no message to answer again.")
        self._answer(turns[asked[-1]]["content"], asked[-1])

    def _save(self, name: str) -> None:
        path, messages = _path(name), self._conversation.messages
        if any("images" in message for message in messages):
            raise InputError("A conversation with images cannot be saved.")
        if path.exists() and path not in self._own_files:
            raise InputError(f"{name} exists already. Give another name.")
        with writing(path):
            write_json(path, {"messages": messages})
        self._own_files.add(path)
        terminal.tell(f"Saved {len(messages):,} messages to {name}.")

    def _load(self, name: str) -> None:
        check_nesting(text := "".join(TextFile(path := _path(name), MAX_CHAT_BYTES).pieces()), name)
        try:
            content = json.loads(text)
        except ValueError as error:
            raise InputError(f"{name} is not valid JSON: {error}.") from error
        if not isinstance(listed := content.get("messages") if isinstance(content, dict) else content, list):
            raise InputError(f'{name} should hold a list of messages, or an object with one as "messages".')
        self._conversation.replace(messages := linked(as_messages(listed, name), None))
        if content == {"messages": messages}:  # saving it again loses nothing
            self._own_files.add(path)
        terminal.tell(f"Loaded {len(messages):,} messages from {name}.")

    def _stats(self, _: str) -> None:
        terminal.tell(summarize(plan := self._conversation.plan)[0])
        if last := self._last:
            used = f"{last.prompt_tokens + len(last.token_ids):,} of {plan.workload.context:,} tokens"
            terminal.tell(self._answers.describe(self._conversation, last), f"That filled {used} of the context.")

    def _help(self, _: str) -> None:
        rows = [(f"{name} {usage}", meaning) for name, (usage, meaning) in COMMANDS.items()]
        terminal.tell(*terminal.table(rows, "<<"), *KEYS)


def _path(name: str) -> Path:
    return user_path(name.strip("'\"")).resolve()


def _line_editor() -> Callable[[], str]:
    """Its history is in memory alone, so that no message is left on disk unasked."""
    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    session: PromptSession[str] = PromptSession(
        "> ",
        prompt_continuation="  ",
        completer=WordCompleter([*COMMANDS], sentence=True),
        complete_while_typing=False,
        reserve_space_for_menu=0,
        key_bindings=keys,
        enable_suspend=True,
        output=create_output(sys.stderr),
    )
    return session.prompt


def _plain_line() -> str:
    terminal.write("> ", sys.stderr)
    return input()
