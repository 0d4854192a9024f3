"""What every request must pass before anything reads it: its host, its origin, its token and its size."""

import ipaddress
import secrets
from collections.abc import Collection
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from h3run import limits
from h3run.errors import InputError

_ON_EVERY_ANSWER = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' blob:; media-src blob:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
_USUAL_PORTS = {"http": 80, "https": 443}
_OTHER_SITE = "other sites' pages may not use this server"
_TOO_LARGE = f"the request is larger than the limit of {limits.UPLOAD_BYTES // 2**20} MiB"


def error_response(status: int, message: str, param: str | None = None) -> JSONResponse:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    error = {"message": message.encode(errors="replace").decode(), "type": kind, "param": param, "code": None}
    return JSONResponse({"error": error}, status, {"WWW-Authenticate": "Bearer"} if status == 401 else None)


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


class Guard:
    """The server listens on `host`. `allowed` are its further names, each with or without a port."""

    def __init__(self, app: ASGIApp, token: str, host: str, allowed: Collection[str]) -> None:
        self._app, self._token, self._is_public = app, token.encode(), not is_loopback(host)
        self._allowed = {_name_and_port(written) for written in allowed}
        self._names = {host.lower(), *(name for name, _ in self._allowed)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        received = 0

        async def limited() -> Message:
            nonlocal received
            message = await receive()
            if (received := received + len(message.get("body", b""))) > limits.UPLOAD_BYTES:
                raise HTTPException(413, _TOO_LARGE)
            return message

        async def marked(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_ON_EVERY_ANSWER)
            await send(message)

        answer = self._refusal(scope["path"], Headers(scope=scope)) or self._app
        await answer(scope, limited, marked)

    def _refusal(self, path: str, headers: Headers) -> JSONResponse | None:
        host, origin, is_api = headers.get("host", ""), headers.get("origin"), path.startswith("/v1")
        if not self._is_own(host):
            return error_response(403, f"this server does not go by the name {host!r:.80}. --allow-host can add it")
        follows_a_link = headers.get("sec-fetch-mode") == "navigate" and not is_api
        is_from_elsewhere = headers.get("sec-fetch-site") in ("cross-site", "same-site") and not follows_a_link
        if is_from_elsewhere:
            return error_response(403, _OTHER_SITE)
        # Browsers name the origin for the page's scripts too. Those must load, so that the page can show this refusal.
        if is_api and origin is not None and not self._is_own_page(origin, host):
            return error_response(403, f"{_OTHER_SITE}. If {origin!r:.80} is its own address, --allow-host can add it")
        scheme, _, token = headers.get("authorization", "").partition(" ")
        is_right = scheme.lower() == "bearer" and secrets.compare_digest(token.strip().encode("latin-1"), self._token)
        if is_api and not is_right:
            return error_response(401, "the token is missing or wrong. Send it as: Authorization: Bearer TOKEN")
        if int(headers.get("content-length", 0)) > limits.UPLOAD_BYTES:
            return error_response(413, _TOO_LARGE)
        return None

    def _is_own(self, host: str) -> bool:
        """Another site can point its own name here, but not an address."""
        with suppress(ValueError):
            name, _ = _name_and_port(host)
            return is_loopback(name) or name in self._names or (self._is_public and bool(ipaddress.ip_address(name)))
        return False

    def _is_own_page(self, origin: str, host: str) -> bool:
        """A proxy may replace `Host` or drop its port, so a page at an allowed name need not match it."""
        if origin in (f"http://{host}", f"https://{host}"):
            return True
        with suppress(ValueError, KeyError):
            (name, port), (host_name, host_port) = _name_and_port(origin), _name_and_port(host)
            port = port or _USUAL_PORTS[urlsplit(origin).scheme]
            is_another_port = name == host_name and host_port not in (None, port)
            return (name, port) in self._allowed or ((name, None) in self._allowed and not is_another_port)
        return False


def _name_and_port(written: str) -> tuple[str, int | None]:
    """Of a name or an address, with or without a port, or of a URL."""
    with suppress(ValueError):
        return str(ipaddress.ip_address(written)), None
    with suppress(ValueError):
        parts = urlsplit(written if "://" in written else f"//{written}")
        if parts.hostname and "@" not in written:
            return parts.hostname, parts.port
    raise InputError(f"{written!r:.80} is not a host's name. Give --allow-host one such as studio.example.com")
