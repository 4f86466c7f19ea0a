"""Errors in OpenAI's shape."""

from typing import Any

from starlette.responses import JSONResponse

from snugfit.spec.errors import InputError, SnugfitError, summarize

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "5"}}


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        if isinstance(error, ApiError):
            return error
        if isinstance(error, SnugfitError):
            return cls(400 if isinstance(error, InputError) else 500, str(error))
        return cls(500, f"{type(error).__name__}: {summarize(error)}")

    def to_dict(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        # They may quote a request's invalid Unicode.
        message, param = (text and text.encode(errors="replace").decode() for text in (str(self), self.param))
        return {"error": {"message": message, "type": kind, "param": param, "code": self.code}}

    def response(self) -> JSONResponse:
        return JSONResponse(self.to_dict(), self.status, _HEADERS.get(self.status))
