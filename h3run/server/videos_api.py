"""/v1/videos and /v1/models, in the shape that OpenAI's client knows."""

import time
from typing import Annotated, Any, Literal

from anyio import to_thread
from fastapi import APIRouter, HTTPException, Query, Request
from fastapi.responses import FileResponse, JSONResponse, Response

from h3run.documents import Model, validate
from h3run.server.admission import admit_shot, admit_take
from h3run.server.forms import read_fields
from h3run.server.job_folder import JobFolder
from h3run.server.model_info import ModelInfo
from h3run.server.orders import ShotOrder, TakeOrder, parsed
from h3run.server.queue import Entry, Queue
from h3run.server.responses import RouteWithHead, apart, completed_entry, entry_of, small_file

_MOST_LISTED = 1000


def resource(entry: Entry) -> dict[str, Any]:
    is_completed = entry.status == "completed"
    state: dict[str, Any] = {"progress": 0, "stage": None, "passes_done": 0, "sketches": 0, "seconds_left": None}
    if entry.status == "in_progress":
        state |= entry.state
    elif entry.is_for_another_model:
        state["stage"] = "waiting for the model that it was sent to"
    elif is_completed:
        state |= {"progress": 100, "passes_done": entry.facts["passes"]}
    times = {"created_at": entry.created_at, "completed_at": entry.completed_at, "expires_at": None}
    head = {"id": entry.id, "object": "video", "status": entry.status, "error": entry.error}
    return head | {"jobs_ahead": entry.jobs_ahead} | state | times | entry.facts


def videos_api(queue: Queue, model: ModelInfo) -> APIRouter:
    router, admitting = APIRouter(prefix="/v1/videos", route_class=RouteWithHead), apart(2)

    @router.post("")
    async def create(request: Request) -> JSONResponse:
        await to_thread.run_sync(queue.require_room)
        given = await read_fields(request)
        return JSONResponse(resource(await admitting(lambda: admit_shot(queue, model, _order(ShotOrder, given)))))

    @router.post("/extensions")
    async def extend(request: Request) -> JSONResponse:
        def admit() -> Entry:
            order = _order(TakeOrder, given)
            completed_entry(queue, order.video)
            return admit_take(queue, model, order)

        await to_thread.run_sync(queue.require_room)
        given = await read_fields(request)
        return JSONResponse(resource(await admitting(admit)))

    @router.get("")
    def listing(
        after: str | None = None,
        limit: Annotated[int, Query(ge=0, le=_MOST_LISTED)] = 20,
        order: Literal["asc", "desc"] = "desc",
    ) -> JSONResponse:
        entries = queue.page(after, limit + 1, order == "desc")
        data = [resource(entry) for entry in entries[:limit]]
        ends = {"first_id": data[0]["id"] if data else None, "last_id": data[-1]["id"] if data else None}
        return JSONResponse({"object": "list", "data": data, "has_more": len(entries) > limit} | ends)

    @router.get("/{video}")
    def retrieve(video: str) -> JSONResponse:
        return JSONResponse(resource(entry_of(queue, video)))

    @router.delete("/{video}")
    def delete(video: str) -> JSONResponse:
        queue.delete(entry_of(queue, video).id)
        return JSONResponse({"id": video, "object": "video.deleted", "deleted": True})

    @router.get("/{video}/content")
    def content(video: str, variant: Literal["video", "thumbnail"] = "video") -> Response:
        name = completed_entry(queue, video).id
        if variant == "thumbnail":
            return small_file(JobFolder(queue.folder(name)).thumbnail, "image/jpeg")
        if not (path := queue.files(name).video).is_file():
            raise HTTPException(404, f"{name} has been removed from the server's folder")
        return FileResponse(path, media_type="video/mp4", filename=path.name)

    @router.get("/{video}/record")
    def record(video: str) -> Response:
        found = queue.files(completed_entry(queue, video).id).read_record()
        return Response(found.without_paths().as_file(), media_type="application/json")

    return router


def models_api(model: ModelInfo) -> APIRouter:
    router = APIRouter(prefix="/v1/models", route_class=RouteWithHead)
    described = {"id": model.name, "object": "model", "created": int(time.time()), "owned_by": "h3run"}

    @router.get("")
    def listing() -> JSONResponse:
        return JSONResponse({"object": "list", "data": [described]})

    @router.get("/{name}")
    def retrieve(name: str) -> JSONResponse:
        if name != model.name:
            raise HTTPException(404, f"this server's model is {model.name!r}, not {name!r:.60}")
        return JSONResponse(described)

    return router


def _order(kind: type[Model], given: dict[str, Any] | bytes) -> Model:
    return validate(kind, parsed(given) if isinstance(given, bytes) else given)
