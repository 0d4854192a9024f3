"""What the two halves of the API share."""

from collections.abc import Awaitable, Callable, Collection
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from anyio import CapacityLimiter, to_thread
from fastapi import HTTPException
from fastapi.responses import Response
from fastapi.routing import APIRoute

from h3run.server.disk import has_space
from h3run.server.job_folder import JobFolder
from h3run.server.queue import Entry, Queue

Result = TypeVar("Result")


class RouteWithHead(APIRoute):
    """Answers HEAD wherever it answers GET, which FastAPI's own does not."""

    def __init__(self, *arguments: Any, methods: Collection[str], **options: Any) -> None:
        super().__init__(*arguments, methods={*methods, "HEAD"} if "GET" in methods else {*methods}, **options)


def apart(threads: int) -> Callable[[Callable[[], Result]], Awaitable[Result]]:
    """Slow work waits for a few threads of its own, so that it can never keep a status from being answered."""
    return partial(to_thread.run_sync, limiter=CapacityLimiter(threads))


def entry_of(queue: Queue, video: str) -> Entry:
    if not video.isascii() or (entry := queue.get(video)) is None:
        raise HTTPException(404, f"there is no video {video!r:.60}")
    return entry


def completed_entry(queue: Queue, video: str) -> Entry:
    if (entry := entry_of(queue, video)).status != "completed":
        raise HTTPException(409, f"{entry.id} " + ("has failed" if entry.error else "is not finished yet"))
    return entry


def folder_of(queue: Queue, video: str) -> JobFolder:
    return JobFolder(queue.folder(entry_of(queue, video).id))


def is_out_of_space(queue: Queue) -> bool:
    """For the queue, or for the job that the worker waits to go on with."""
    return not has_space(queue.own_folder, queue.worker_state.get("needed_bytes", 0))


def small_file(path: Path, media_type: str) -> Response:
    """Read at once, since the worker may replace it."""
    try:
        return Response(path.read_bytes(), media_type=media_type)
    except FileNotFoundError:
        raise HTTPException(404, "this is not there yet, or no longer") from None
