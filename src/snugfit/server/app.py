"""The server's routes."""

import time
from dataclasses import dataclass

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from snugfit.server.errors import ApiError
from snugfit.server.exchange import Exchanges
from snugfit.server.gate import Gate
from snugfit.spec.serving import Serving


class Routes:
    """They answer 503 until there are `exchanges`."""

    def __init__(self, serving: Serving) -> None:
        self.exchanges: Exchanges | None = None
        self._created = int(time.time())
        routes = [
            Route("/health", self._health),
            Route("/metrics", self._metrics),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._model),
            Route("/v1/chat/completions", _Completions(self, chat=True), methods=["POST"]),
            Route("/v1/completions", _Completions(self, chat=False), methods=["POST"]),
        ]
        app = Starlette(routes=routes, exception_handlers={HTTPException: _refuse, ApiError: _refuse})
        app.router.redirect_slashes = False
        self.app: ASGIApp = Gate(app, serving)
        if origins := serving.allowed_origins:
            self.app = CORSMiddleware(self.app, origins, allow_methods=["GET", "POST"], allow_headers=["*"])

    @property
    def ready(self) -> Exchanges:
        if self.exchanges is None:
            raise ApiError(503, "The model is still loading.", code="loading")
        return self.exchanges

    async def _health(self, request: Request) -> Response:
        return JSONResponse(self.ready and {"status": "ok"})

    async def _metrics(self, request: Request) -> Response:
        dispatcher = self.ready.dispatcher
        return Response(dispatcher.metrics.text(dispatcher.engine.plan), media_type=CONTENT_TYPE_LATEST)

    async def _models(self, request: Request) -> Response:
        return JSONResponse({"object": "list", "data": [self._description()]})

    async def _model(self, request: Request) -> Response:
        if request.path_params["name"] != self.ready.model:
            raise ApiError(404, f"The server has only {self.ready.model}.", "model", "model_not_found")
        return JSONResponse(self._description())

    def _description(self) -> dict[str, object]:
        usual = {"id": self.ready.model, "object": "model", "created": self._created, "owned_by": "snugfit"}
        return usual | {"max_model_len": self.ready.dispatcher.engine.plan.workload.context}


@dataclass(frozen=True)
class _Completions:
    """An ASGI application, since it watches its connection while it answers."""

    routes: Routes
    chat: bool

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.routes.ready.answer(self.chat, scope, receive, send)


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}: {request.method} {request.scope['path'][:100]}")
    return ApiError.of(error).response()
