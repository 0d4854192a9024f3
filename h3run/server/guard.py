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

_ON_EVERY_ANSWER = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' blob:; media-src blob:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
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
    """`names` are those that the server goes by besides loopback's."""

    def __init__(self, app: ASGIApp, token: str, names: Collection[str], is_public: bool) -> None:
        self._app, self._token, self._is_public = app, token.encode(), is_public
        self._names = {name.lower() for name in names}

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
        if is_from_elsewhere or origin not in (None, f"http://{host}", f"https://{host}"):
            return error_response(403, "other sites' pages may not use this server")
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
            name = "" if "@" in host else urlsplit(f"//{host}").hostname or ""
            return is_loopback(name) or name in self._names or (self._is_public and bool(ipaddress.ip_address(name)))
        return False
