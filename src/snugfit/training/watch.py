"""Looks up from the work at every layer, in both passes: for a request to stop, and at the resident set."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import psutil
from torch import Tensor, nn

from snugfit.devices import cpu
from snugfit.hf.skeleton import Model, find_blocks
from snugfit.planner.memory import TRAINING_SLACK
from snugfit.spec.plan import Plan

SIGNALS = (signal.SIGINT, signal.SIGTERM)
GROWTH_SHARE = 0.4  # of the activations' peak


class StoppedError(Exception):
    """A signal came. The state is that of the last whole step."""


class Watch:
    def __init__(self, model: Model, plan: Plan) -> None:
        self.signal: int | None = None
        self._process = psutil.Process()
        # The heap keeps what is freed. Between two looks it can grow by what one layer allocates.
        margin = 0 if plan.stages else int(plan.memory.activations / TRAINING_SLACK * GROWTH_SHARE)
        self._ceiling_bytes = None if plan.stages else plan.memory.total - margin
        layers = [module for module in model.modules() if any(p.dim() > 1 for p in module.parameters(recurse=False))]
        self._modules = [*find_blocks(model).values()] if plan.stages else layers

    @contextmanager
    def watching(self) -> Iterator[None]:
        """The first Ctrl-C or SIGTERM is put off until the end of this, and a second acts at once."""
        with ExitStack() as stack:
            stack.callback(self._deliver)
            if self._ceiling_bytes:
                stack.enter_context(cpu.reusing_heap())
            for module in self._modules:
                stack.callback(module.register_forward_hook(self._after).remove)
            own = threading.current_thread() is threading.main_thread()
            before = {number: signal.getsignal(number) for number in SIGNALS if own}
            self._before = {
                number: handler for number, handler in before.items() if handler not in (None, signal.SIG_IGN)
            }
            stack.callback(self._restore)
            for number in self._before:
                signal.signal(number, self._note)
            yield

    def look(self, *_: Any) -> None:
        if self.signal:
            raise StoppedError
        if self._ceiling_bytes and self._process.memory_info().rss > self._ceiling_bytes:
            cpu.release_memory()

    def _after(self, module: nn.Module, args: Any, output: Any) -> None:
        self.look()
        if isinstance(output, Tensor) and output.requires_grad:
            output.register_hook(self.look)

    def _note(self, number: int, frame: object) -> None:
        self.signal = number
        self._restore()

    def _restore(self) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def _deliver(self) -> None:
        if self.signal:
            signal.raise_signal(self.signal)
