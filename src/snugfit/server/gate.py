"""Refuses requests without the key, and those that a web page makes a browser send."""

import re
import secrets
import socket

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from snugfit.server.errors import ApiError
from snugfit.spec.serving import Serving, address_of, is_loopback

_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+?))\.?(?::\d+)?")


class Gate:
    def __init__(self, app: ASGIApp, serving: Serving) -> None:
        self._app, self._serving = app, serving

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(Headers(scope=scope), scope["path"])
        await (refusal.response() if refusal else self._app)(scope, receive, send)

    def _refusal(self, headers: Headers, path: str) -> ApiError | None:
        serving, host = self._serving, headers.get("host", "")
        if not self._is_own(host.lower()):
            return ApiError(403, f"The server is not known as {host[:80]!r}. Start it with --allow-host for that name.")
        if (origin := headers.get("origin")) is not None and origin not in serving.allowed_origins:
            return ApiError(403, f"Pages of {origin[:80]!r} may not call the server. Start it with --allow-origin.")
        scheme, _, key = headers.get("authorization", "").partition(" ")
        if serving.api_key is None or path == "/health":
            return None
        if scheme.lower() == "bearer" and secrets.compare_digest(key.strip().encode(), serving.api_key.encode()):
            return None
        return ApiError(401, "The API key is missing or wrong.", code="invalid_api_key")

    def _is_own(self, host: str) -> bool:
        """In DNS rebinding, a page points a name of its own at this machine. It cannot do so with an address."""
        serving, found = self._serving, _HOST.fullmatch(host)
        name = found[1] or found[2] if found else ""
        if is_loopback(name) or name in (each.lower() for each in serving.allowed_hosts):
            return True
        reachable = address_of(name) is not None or name in (serving.host.lower(), socket.gethostname().lower())
        return not is_loopback(serving.host) and bool(serving.api_key or reachable)
