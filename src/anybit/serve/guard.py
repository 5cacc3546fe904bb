"""Who may call: the key, and the web pages that a browser speaks for."""

import hmac
import ipaddress
import re
import socket
from fnmatch import fnmatchcase
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from anybit.serve.errors import ApiError
from anybit.serve.settings import Settings


class Guard:
    def __init__(self, settings: Settings) -> None:
        self._key = settings.api_key
        self._patterns = [each.replace("[", "[[]") for each in settings.origins]
        own = socket.gethostname().lower()
        self._own_names = {own, f"{own.partition('.')[0]}.local"}

    def check(self, headers: Headers) -> None:
        """A key is all that is needed, since no page has it unless it was given it."""
        if self._key is None:
            return self._check_page(headers)
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        given = bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
        key = self._key.encode()
        if not any(hmac.compare_digest(each.strip().encode("latin-1"), key) for each in given):
            raise ApiError(
                401,
                "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY', or as "
                "'x-api-key: KEY'.",
                code="invalid_api_key",
            )

    def shares_with(self, origin: str) -> bool:
        """Whether pages of this origin may read the answers."""
        name = _host_name(origin)
        # Anyone can have a name such as 192.168.1.example.com.
        fitting = (x for x in self._patterns if _is_address(name) or not _is_range(x))
        return _is_loopback(name) or any(fnmatchcase(origin.lower(), each) for each in fitting)

    def cors_headers(self, headers: Headers) -> dict[str, str]:
        if not self.shares_with(origin := headers.get("origin", "")) or not origin:
            return {"vary": "Origin"}
        return {
            "vary": "Origin",
            "access-control-allow-origin": origin,
            "access-control-expose-headers": "retry-after",
        }

    def preflight_headers(self, headers: Headers) -> dict[str, str]:
        if not self.shares_with(headers["origin"]):
            raise _refusal(headers["origin"])
        return {
            "access-control-allow-methods": "GET, POST, DELETE",
            "access-control-allow-headers": headers.get("access-control-request-headers", ""),
            "access-control-allow-private-network": "true",
            "access-control-max-age": "600",
        }

    def _check_page(self, headers: Headers) -> None:
        """A page of this server's own origin is trusted only under a name that nobody else
        controls. Any other name may have been pointed here by DNS rebinding."""
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        name = _host_name(f"//{host}")
        is_ours = _is_address(name) or _is_loopback(name) or name in self._own_names
        if origin is not None:
            if not (self.shares_with(origin) or (is_ours and origin.partition("://")[2] == host)):
                raise _refusal(origin)
        # An image, a frame or a link names none, and a GET may load a model.
        elif (
            headers.get("sec-fetch-site") == "cross-site"
            and headers.get("sec-fetch-mode") != "cors"
        ):
            message = "Another site's page may not lead here. Type the address yourself."
            raise ApiError(403, message, code="origin_not_allowed")
        # A page's GET to its own origin names none. Programs may use any name, as in containers.
        elif "Gecko" in headers.get("user-agent", "") and not is_ours:
            origins = [f"{scheme}://{host}" for scheme in ("http", "https")]
            if not any(map(self.shares_with, origins)):
                raise _refusal(origins[headers.get("x-forwarded-proto") == "https"])


def _refusal(origin: str) -> ApiError:
    return ApiError(
        403,
        f"Pages from {origin[:100]} may not use this server. To allow them, start it with "
        f"--allow-origin {origin[:100]}",
        code="origin_not_allowed",
    )


def _host_name(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


def _is_range(pattern: str) -> bool:
    """As in http://192.168.1.*"""
    return bool(re.fullmatch(r"[^/]*//[0-9][0-9.*]*(:.*)?", pattern))


def _is_loopback(name: str) -> bool:
    if _is_address(name):
        return ipaddress.ip_address(name).is_loopback
    return name == "localhost" or name.endswith(".localhost")
