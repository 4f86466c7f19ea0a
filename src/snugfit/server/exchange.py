"""One request for completions, from its body to the last byte of its answer."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from snugfit.modeling.tokenizer import token_bytes
from snugfit.planner.text_memory import body_bytes, waiting_bytes
from snugfit.server.completions import Completion
from snugfit.server.dispatcher import Dispatcher, Job, Update
from snugfit.server.errors import ApiError
from snugfit.server.queries import read_query
from snugfit.spec.sizes import KIB, format_size

READ_SECONDS, WRITE_SECONDS = 30, 60  # for a whole body; and for a client to take any of its answer
KEEP_ALIVE_SECONDS = 10
PIECE_BYTES = 32 * KIB
CLIENT_LEFT = 499  # as nginx counts it


class Exchanges:
    """It holds the count and the memory of the requests in progress within the plan. All of it is on the event loop."""

    def __init__(self, dispatcher: Dispatcher, model: str, queue: int, log: Callable[[str], None]) -> None:
        self.dispatcher, self.model, self._log = dispatcher, model, log
        self._workload, self._bytes_of = dispatcher.engine.plan.workload, token_bytes(dispatcher.engine.tokenizer)
        self._most, self._held = self._workload.batch + queue, dict[object, int]()  # bytes, by request
        self._reader = ThreadPoolExecutor(1, "snugfit-reader")  # the plan has room to parse one body at a time

    async def answer(self, chat: bool, scope: Scope, receive: Receive, send: Send) -> None:
        status, key = CLIENT_LEFT, object()
        try:
            self._hold(key, 0)
            body = await self._body(key, Request(scope, receive))
            reading = self._reader.submit(read_query, self.dispatcher.engine, body, chat)
            del body
            query = await asyncio.wrap_future(reading)
            self._hold(key, query.waiting_bytes)
            status = await self._run(Job(query), receive, send)
        except ClientDisconnect:
            pass
        except Exception as error:
            status = (refusal := self._noted(error)).status
            self._held.pop(key, None)
            await refusal.response()(scope, receive, send)
        finally:
            self._held.pop(key, None)
            self.dispatcher.metrics.observe_request(status)

    def _hold(self, key: object, nbytes: int) -> None:
        self._held[key] = nbytes
        if len(self._held) > self._most or sum(self._held.values()) > waiting_bytes(self._workload):
            raise ApiError(429, "The server's queue is full. Try again soon.", code="queue_full")

    async def _body(self, key: object, request: Request) -> bytes:
        # A page can send any other type without asking first.
        if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise ApiError(415, "The body must be sent with Content-Type: application/json.")
        body, most = bytearray(), body_bytes(self._workload)
        try:
            async with asyncio.timeout(READ_SECONDS):
                async for piece in request.stream():
                    body += piece
                    if max(len(body), int(request.headers.get("content-length", 0))) > most:
                        raise ApiError(413, f"The body is larger than the {format_size(most)} that the server reads.")
                    self._hold(key, len(body))
        except TimeoutError:
            raise ApiError(408, f"The body did not arrive within {READ_SECONDS} seconds.") from None
        return bytes(body)

    async def _run(self, job: Job, receive: Receive, send: Send) -> int:
        """Returns the status. The job ends as soon as its client leaves."""
        completion = Completion(job.query, self.model, self._bytes_of)
        work = asyncio.ensure_future((self._stream if job.query.stream else self._whole)(job, completion, send))
        leaving = asyncio.ensure_future(receive())
        self.dispatcher.submit(job)
        try:
            await asyncio.wait((work, leaving), return_when=asyncio.FIRST_COMPLETED)
            with suppress(TimeoutError):
                return work.result() if work.done() else CLIENT_LEFT
            return CLIENT_LEFT
        finally:
            work.cancel()
            leaving.cancel()
            self.dispatcher.leave(job)

    async def _whole(self, job: Job, completion: Completion, send: Send) -> int:
        while not completion.done:
            completion.add(_checked(await job.updates.get()))
        body = _json(completion.whole())
        await _start(send, {"content-type": "application/json", "content-length": str(len(body))})
        await _write(send, body, last=True)
        return 200

    async def _stream(self, job: Job, completion: Completion, send: Send) -> int:
        await _start(
            send, {"content-type": "text/event-stream", "cache-control": "no-cache", "x-accel-buffering": "no"}
        )
        await _write(send, _events(completion.opening()))
        status = 200
        async for update in _updates(job):
            if isinstance(update, Exception):  # too late for a status, so it is a chunk
                status = (failure := self._noted(update)).status
                await _write(send, _events([failure.to_dict()]))
                break
            await _write(send, _events(completion.chunks(update)) if update else b": waiting\n\n")
            if completion.done:
                break
        await _write(send, b"data: [DONE]\n\n", last=True)
        return status

    def _noted(self, error: Exception) -> ApiError:
        if (found := ApiError.of(error)).status == 500:
            self._log(f"A request failed: {found}")
        return found


async def _updates(job: Job) -> AsyncIterator[Update | Exception | None]:
    """None whenever there has been none for a while."""
    while True:
        update = None
        with suppress(TimeoutError):
            async with asyncio.timeout(KEEP_ALIVE_SECONDS):
                update = await job.updates.get()
        yield update


def _checked(update: Update | Exception) -> Update:
    if isinstance(update, Exception):
        raise update
    return update


def _json(content: Any) -> bytes:
    return json.dumps(content, separators=(",", ":")).encode()


def _events(chunks: Iterable[Any]) -> bytes:
    return b"".join(b"data: %b\n\n" % _json(chunk) for chunk in chunks)


async def _start(send: Send, headers: dict[str, str]) -> None:
    listed = [(name.encode(), value.encode()) for name, value in headers.items()]
    await send({"type": "http.response.start", "status": 200, "headers": listed})


async def _write(send: Send, data: bytes, last: bool = False) -> None:
    """In pieces, so that what a client does not read is not copied into the connection's buffer."""
    for start in range(0, len(data), PIECE_BYTES):
        piece, more = data[start : start + PIECE_BYTES], not last or start + PIECE_BYTES < len(data)
        async with asyncio.timeout(WRITE_SECONDS):
            await send({"type": "http.response.body", "body": piece, "more_body": more})
