"""The server as a whole: the API, the studio's files, errors in plain words, and the worker beside it."""

import errno
import mimetypes
import socket
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import uvicorn
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.staticfiles import StaticFiles
from filelock import FileLock, Timeout
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from h3run.errors import InputError, is_disk_full
from h3run.record.record import before_any_path
from h3run.schedule.timeline import LEVELS
from h3run.server.disk import own_folder_in
from h3run.server.guard import Guard, error_response
from h3run.server.model_info import ModelInfo
from h3run.server.queue import Queue, QueueFull
from h3run.server.responses import RouteWithHead, is_out_of_space
from h3run.server.studio_api import studio_api
from h3run.server.supervisor import Supervisor
from h3run.server.videos_api import models_api, videos_api

_SECONDS_FOR_LAST_ANSWERS = 2
_PARAMS = {  # the request's field that gives each of a timeline's settings, where their names differ
    **dict.fromkeys(("width", "height"), "size"),
    **dict.fromkeys((*LEVELS, "unit", "num_frames"), "timeline"),
    **{"first_frame": "input_reference", "duration": "seconds"},
}


def serve(
    out: Path,
    model: ModelInfo,
    worker_command: Sequence[str],
    address: tuple[str, int],
    names: Collection[str],
    token: str,
    on_listening: Callable[[int], None],
) -> int:
    """Until a signal stops it, or no worker can start. Gives the exit code."""
    own_folder = own_folder_in(out)
    try:
        only_server = FileLock(own_folder / "server.lock", blocking=False, fallback_to_soft=False).acquire()
    except Timeout:
        raise InputError(f"another server is using {out}. Stop it, or choose another `out`") from None
    except OSError as error:
        if error.errno not in (errno.ENOLCK, errno.ENOSYS):
            raise
        raise InputError(f"the queue needs file locks, and {out} has none. Choose an `out` on a local disk") from None
    with only_server, _listening(address) as listener:
        queue = Queue(out)
        supervisor = Supervisor(queue, worker_command, lambda: setattr(server, "should_exit", True))
        app = Guard(create_app(queue, model, lambda: supervisor.takes_jobs), token, address[0], names)
        server = uvicorn.Server(_quiet_config(app))
        with supervisor:
            on_listening(listener.getsockname()[1])
            server.run([listener])
    return supervisor.exit_code


def create_app(queue: Queue, model: ModelInfo, takes_jobs: Callable[[], bool]) -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.router.route_class = RouteWithHead
    app.include_router(videos_api(queue, model))
    app.include_router(models_api(model))
    app.include_router(studio_api(queue, model))

    @app.get("/health")
    def health() -> JSONResponse:
        status = "disk_full" if is_out_of_space(queue) else "ok" if takes_jobs() else "loading"
        return JSONResponse({"status": status}, 200 if status == "ok" else 503)

    def in_plain_words(request: Request, error: Exception) -> JSONResponse:
        if isinstance(error, HTTPException):
            return error_response(error.status_code, error.detail)
        if isinstance(error, RequestValidationError):
            return error_response(400, "; ".join(f"{it['loc'][-1]}: {it['msg']}" for it in error.errors()))
        if isinstance(error, InputError):
            message = str(error).replace(f"{queue.out}/", "")
            param = _PARAMS.get(error.setting or "", error.setting)
            return error_response(429 if isinstance(error, QueueFull) else 400, message, param)
        if isinstance(error, ClientDisconnect):
            return error_response(400, "the request was cut short")
        if is_disk_full(error):
            return error_response(507, "the server's disk is full. Delete some videos or free some space, then retry")
        return error_response(500, before_any_path(f"the server failed: {type(error).__name__}: {error}"))

    for kind in (HTTPException, RequestValidationError, InputError, ClientDisconnect, OSError, Exception):
        app.add_exception_handler(kind, in_plain_words)
    mimetypes.add_type("text/javascript", ".js")  # Windows may say otherwise, and then no module loads
    app.mount("/", StaticFiles(directory=Path(__file__).parent / "studio", html=True))
    return app


def _listening(address: tuple[str, int]) -> socket.socket:
    try:
        listener = socket.create_server(address, family=socket.AF_INET6 if ":" in address[0] else socket.AF_INET)
    except OSError as error:
        reason = str(error.strerror).partition(" (")[0]
        raise InputError(f"cannot listen on {address[0]}, port {address[1]}: {reason}. Choose another `port`") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # else a small answer may wait 40 ms
    return listener


def _quiet_config(app: ASGIApp) -> uvicorn.Config:
    """With no log of requests, since a client may put the token where it does not belong."""
    return uvicorn.Config(
        app,
        lifespan="off",
        ws="none",
        access_log=False,
        log_level="error",
        server_header=False,
        timeout_graceful_shutdown=_SECONDS_FOR_LAST_ANSWERS,
    )
