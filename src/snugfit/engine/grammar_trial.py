"""Compiles grammars in a child process first, where their time and memory can be bounded.

llguidance's own limits do not cover its reading of a schema: a few kilobytes of `allOf` can take it minutes. The child
runs this file as a script, so it imports nothing else of snugfit.
"""

import json
import resource
import signal
import sys
from contextlib import suppress
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen

from llguidance import LLMatcher, LLParserLimits

# planner/text_memory.py counts on these. A state of the lexer takes under a kilobyte.
LIMITS = LLParserLimits(max_lexer_states=8192, max_grammar_size=50_000, verbose_errors=False)
MOST_SECONDS = 2  # of processor time


class GrammarTrial:
    """For one thread at a time. The child ends when this is freed, and is replaced when it passes a bound."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._child: Popen[str] | None = None

    def error(self, grammar: str) -> str:
        """Why it cannot be used, or an empty string."""
        if self._child is None or self._child.poll() is not None:  # a fork's child sees it as ended too
            self._stop()
            line = [sys.executable, "-P", __file__, str(self._most_bytes)]
            self._child = Popen(line, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, text=True, start_new_session=True)
        assert self._child.stdin
        assert self._child.stdout
        try:
            print(json.dumps(grammar), file=self._child.stdin, flush=True)
            if answer := self._child.stdout.readline():
                return str(json.loads(answer))
        except BaseException:  # its answer would be taken for the next grammar's
            self._stop()
            raise
        status = self._child.wait()
        if status == -signal.SIGPROF:
            return f"it takes more than {MOST_SECONDS} seconds to compile."
        if status in (-signal.SIGABRT, -signal.SIGSEGV):
            return f"it takes more than {self._most_bytes >> 20} MiB to compile."
        raise ChildProcessError(f"The process that compiles schemas ended with status {status}.")

    def _stop(self) -> None:
        if child := self._child:
            self._child = None
            with suppress(BrokenPipeError), child:
                child.kill()

    __del__ = _stop


def _answer_lines(most_bytes: int) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    usual = resource.getrlimit(resource.RLIMIT_DATA)
    used = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    for line in sys.stdin:
        grammar = json.loads(line)
        resource.setrlimit(resource.RLIMIT_DATA, (used + most_bytes, usual[1]))
        signal.setitimer(signal.ITIMER_PROF, MOST_SECONDS)
        failed, messages = LLMatcher.validate_grammar_with_warnings(grammar, limits=LIMITS)
        resource.setrlimit(resource.RLIMIT_DATA, usual)
        print(json.dumps(messages[0] if failed else ""), flush=True)


if __name__ == "__main__":
    _answer_lines(int(sys.argv[1]))
