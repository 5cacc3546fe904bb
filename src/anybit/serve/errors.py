"""A refusal, and the shape in which OpenAI's clients expect it."""

import logging
from typing import Any

from anybit.engine.inputs import PromptTooLongError
from anybit.errors import AnybitError, InputError, OptionError, UnsupportedModelError

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}
_PARAMS = {"output": "response_format", "template_variables": "chat_template_kwargs"}

log = logging.getLogger("anybit.serve")


class ApiError(AnybitError):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message[:1000])  # it may quote the request
        self.status, self.param, self.code = status, param, code

    @property
    def headers(self) -> dict[str, str]:
        return _HEADERS.get(self.status, {})


def unsupported(name: str, advice: str = "Leave it out.") -> ApiError:
    return ApiError(400, f"{name} is not supported. {advice}", name, "unsupported_parameter")


def as_api_error(error: Exception) -> ApiError:
    """What is not the client's fault goes to the log, since it may tell of this machine."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, PromptTooLongError):
        return ApiError(400, str(error), code="context_length_exceeded")
    if isinstance(error, OptionError):
        return ApiError(400, str(error), _PARAMS.get(error.option, error.option))
    if isinstance(error, InputError | UnsupportedModelError):
        return ApiError(400, str(error))
    log.error("A request failed.", exc_info=error)
    return ApiError(500, "The server failed. Its log has the cause.")


def openai_error(error: ApiError) -> dict[str, Any]:
    kind = _TYPES.get(error.status, "invalid_request_error")
    return {
        "error": {
            "message": str(error),
            "type": "server_error" if error.status >= 500 else kind,
            "param": error.param,
            "code": error.code,
        }
    }
