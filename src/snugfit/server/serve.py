"""The server's life: it listens, loads the model, answers, and on a signal finishes what it has accepted.

HTTP has a thread of its own. The engine stays on the main thread, which the other ranks and signals need.
"""

import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import uvicorn

from snugfit.distributed.controller import Controller
from snugfit.engine.engine import Engine
from snugfit.engine.ranks import start_engine
from snugfit.io.paths import shareable_name
from snugfit.loading.growth import grown
from snugfit.loading.planning import plan_here, require_fit
from snugfit.server.app import Routes
from snugfit.server.dispatcher import Dispatcher
from snugfit.server.errors import ApiError
from snugfit.server.exchange import Exchanges
from snugfit.server.metrics import Metrics
from snugfit.spec.errors import InputError, SnugfitError
from snugfit.spec.options import Options
from snugfit.spec.plan import Plan
from snugfit.spec.serving import Serving

CLOSING_SECONDS = 2  # for clients to get their errors, when the server cannot finish their answers


def serve(
    controller: Controller,
    model: str,
    fit: Options,
    serving: Serving,
    choose_batch: bool,
    on_plan: Callable[[Plan], None],
    on_ready: Callable[[str, Plan], None],
) -> None:
    """`on_ready` gets the URL."""
    progress, routes = controller.worker.progress, Routes(serving)
    with _listening(routes, serving) as http:
        planned = plan_here(
            model, replace(fit, starts_ranks=True, constrained=True, served=True, offers_vision=True), controller
        )
        if require_fit(model, planned.plan).mesh.dp > 1:
            raise InputError("A server has one replica. Use --tp or --pp, or start a server for each replica.")
        on_plan((planned := grown(planned, batch=choose_batch)).plan)
        engine: Engine = start_engine(controller, planned)
        dispatcher = Dispatcher(engine, Metrics())
        http.on_end = dispatcher.wake
        with _draining_on_signals(http) as signals:
            routes.exchanges = Exchanges(dispatcher, shareable_name(model), serving.queue, progress.note)
            on_ready(http.url, engine.plan)
            try:
                while not http.ended:
                    dispatcher.turn()
                    if controller.watchdog:
                        controller.watchdog.check()
            finally:
                dispatcher.abort(ApiError(503, "The server has stopped."))
    if not signals:
        raise SnugfitError("The HTTP server stopped by itself.")
    if signal.SIGINT in signals:
        raise KeyboardInterrupt


class _Http(threading.Thread):
    def __init__(self, routes: Routes, listener: socket.socket) -> None:
        super().__init__(name="snugfit-http", daemon=True)
        host, port = listener.getsockname()[:2]
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
        self.ended = False
        self.on_end: Callable[[], None] = lambda: None
        quiet = {"log_config": None, "log_level": "critical", "access_log": False, "server_header": False}
        plain = {"loop": "asyncio", "http": "h11", "ws": "none", "lifespan": "off", "proxy_headers": False}
        config = uvicorn.Config(routes.app, **quiet, **plain)  # type: ignore[arg-type]
        config.load()  # before the plan, which counts what is imported
        self.server, self._listener = uvicorn.Server(config), listener

    def run(self) -> None:
        try:
            self.server.run([self._listener])
        finally:
            self.ended = True
            self.on_end()


@contextmanager
def _listening(routes: Routes, serving: Serving) -> Iterator[_Http]:
    try:
        family, *_, address = min(socket.getaddrinfo(serving.host, serving.port, type=socket.SOCK_STREAM))
        listener = socket.create_server(address[:2], family=family)
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot listen on {serving.host[:60]}, port {serving.port}: {error}.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or a token would wait for the last one's ACK
    with listener:
        (http := _Http(routes, listener)).start()
        try:
            yield http
        finally:
            http.server.should_exit = True
            http.join(CLOSING_SECONDS)


@contextmanager
def _draining_on_signals(http: _Http) -> Iterator[list[int]]:
    """After the first signal it accepts no more requests. A second ends those that it has."""
    signals: list[int] = []

    def stop(number: int, frame: object) -> None:
        signals.append(number)
        http.server.should_exit = True
        if len(signals) > 1:
            raise KeyboardInterrupt

    usual = {number: signal.signal(number, stop) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        yield signals
    finally:
        for number, handler in usual.items():
            signal.signal(number, handler)
