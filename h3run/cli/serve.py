"""h3run serve"""

import json
import logging
import os
import secrets
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from h3run.cli import options
from h3run.cli.launching import end_with, take_place
from h3run.cli.output import SayHandler, say
from h3run.cli.progress import ProgressLines
from h3run.cli.stopping import STOPPING
from h3run.progress import cancellable, log

_WORKERS_NICENESS = 5  # so that the page answers on a machine with few cores


class _BestEffortLog(SayHandler):
    """A log on a full disk must not end the server."""

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):
            super().emit(record)


def serve(
    *,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any that is free.")] = 8000,
    allow_host: Annotated[
        list[str] | None, typer.Option(help="A further name that clients reach it by.", metavar="NAME")
    ] = None,
    out: Annotated[Path, typer.Option(help="For the videos and the queue.", metavar="FOLDER")] = Path("videos"),
    model: options.ModelFlags,
    gpus: options.Gpus = None,
) -> None:
    """Keep the model loaded, behind a queue, an HTTP API and a studio in the browser."""
    from h3run.server import app
    from h3run.server.guard import is_loopback
    from h3run.server.model_info import ModelInfo

    out, info = out.expanduser().absolute(), ModelInfo.of(model.given())
    given_token = os.environ.get("H3RUN_TOKEN", "").strip()
    token = given_token or secrets.token_urlsafe(24)
    worker = [sys.executable, "-m", "h3run", "work", str(out), json.dumps(model.given()), str(os.getpid())]

    def announce(bound_port: int) -> None:
        name = "127.0.0.1" if host in ("0.0.0.0", "::", "") else f"[{host}]" if ":" in host else host
        studio = "The studio, which asks for H3RUN_TOKEN" if given_token else "The studio"
        say(*filter(None, [info.notice]), f"Videos go to {out}. {studio}:")
        print(f"http://{name}:{bound_port}/" + ("" if given_token else f"#token={token}"), flush=True)
        if not is_loopback(host):
            say(
                f"It listens on {host or 'every address'}, unencrypted. Reach it through a tunnel or a trusted network."
            )

    log.handlers = [_BestEffortLog()]
    worker += [] if gpus is None else [f"--gpus={gpus}"]
    raise typer.Exit(app.serve(out, info, worker, (host, port), allow_host or (), token, announce))


def work(out: Path, runner_options: str, server: int, gpus: options.Gpus = None) -> None:
    """The server's worker. Only the server starts it."""
    end_with(server)
    log.handlers = [_BestEffortLog()]
    take_place(gpus)
    if hasattr(os, "nice"):
        os.nice(_WORKERS_NICENESS)
    from h3run.server import worker
    from h3run.server.supervisor import worker_lock

    with worker_lock(queue := worker.PatientQueue(out)):
        worker.work(queue, json.loads(runner_options), cancellable(ProgressLines(), STOPPING), STOPPING)
