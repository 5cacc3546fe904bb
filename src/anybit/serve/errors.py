"""Errors in the shape that OpenAI's clients expect."""

from typing import Any

from anybit.errors import AnybitError

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


class ApiError(AnybitError):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @property
    def body(self) -> dict[str, Any]:
        kind = (
            "server_error"
            if self.status >= 500
            else _TYPES.get(self.status, "invalid_request_error")
        )
        message = str(self)[:1000]  # it may quote the request
        return {"error": {"message": message, "type": kind, "param": self.param, "code": self.code}}

    @property
    def headers(self) -> dict[str, str]:
        return {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}.get(self.status, {})
