"""What the studio needs besides the videos: plans, pictures on the way, and verdicts."""

import base64
import io
import re
import shutil
from typing import Annotated, Any

from anyio import to_thread
from fastapi import APIRouter, HTTPException, Query, Request
from fastapi import Path as PathPart
from fastapi.responses import JSONResponse, Response

from h3run import limits
from h3run.loader.model_files import MINI
from h3run.record.differences import differing_names
from h3run.runner.take import identity_of
from h3run.schedule import grid
from h3run.schedule.images import load_image, notes_on_image
from h3run.schedule.keys import KEYS, MOTIONS, PANS, PRESETS, TILTS
from h3run.schedule.planner import plan
from h3run.schedule.reading import load_timeline
from h3run.schedule.timeline import ImageFile, Timeline
from h3run.server.admission import check_length
from h3run.server.drafts import draft_of, draft_of_take, timeline_of
from h3run.server.job_folder import publish
from h3run.server.lanes import lanes_of
from h3run.server.model_info import ModelInfo
from h3run.server.orders import timeline_fields
from h3run.server.queue import Queue
from h3run.server.responses import RouteWithHead, apart, completed_entry, folder_of, is_out_of_space, small_file

_KEY_WORDS = MOTIONS | TILTS | PANS | {"F": "pans sharply"}


def studio_api(queue: Queue, model: ModelInfo) -> APIRouter:
    router = APIRouter(prefix="/v1", route_class=RouteWithHead)
    planning, decoding, judging = apart(2), apart(1), apart(1)

    @router.post("/studio")
    def describe() -> JSONResponse:
        """A POST, since a GET does not carry the page's origin: so the page learns at once if its origin is refused."""
        worker = queue.worker_state
        return JSONResponse(
            {
                "model": model.name,
                "notice": model.notice,
                "has_own_scene": model.name == MINI,
                "loading": None if "is_ready" in worker else worker.get("stage", "start"),
                "is_disk_full": is_out_of_space(queue),
                "defaults": model.defaults.model_dump(),
                "fps": grid.FPS,
                "pass_frames": grid.TRAINED_FRAMES,
                "most_seconds": limits.JOB_SECONDS,
                "keys": {key: _KEY_WORDS[key] for key in KEYS},
                "presets": {name: re.findall(r"\w", keys) for name, keys in PRESETS.items()},
            }
        )

    @router.post("/plan")
    async def make_plan(
        request: Request, kept_frames: Annotated[int, Query(ge=0)] = 0, lanes: bool = False
    ) -> Response:
        def planned(content: bytes) -> str:
            made = plan(_timeline_without_image(content).with_defaults(model.defaults), kept_frames=kept_frames)
            return (lanes_of(made) if lanes else made).model_dump_json()

        body = await request.body()
        return Response(await planning(lambda: planned(body)), media_type="application/json")

    @router.post("/studio/timeline")
    async def open_timeline(request: Request) -> Any:
        def opened() -> dict[str, Any]:
            return draft_of(_timeline_without_image(body)) | {"first_frame": timeline_fields(body).get("first_frame")}

        body = await request.body()
        return await planning(opened)

    @router.post("/studio/first-frame")
    async def first_frame(request: Request, width: int | None = None, height: int | None = None) -> Any:
        """As the model will see it."""

        def fitted() -> dict[str, Any]:
            size = load_timeline({"preset": "still"}, width=width, height=height).with_defaults(model.defaults)
            check_length(size)
            image = load_image(ImageFile(body), size.size(model.defaults))
            image.save(content := io.BytesIO(), "PNG", compress_level=1)
            return {
                "png": base64.b64encode(content.getvalue()),
                "notes": notes_on_image(ImageFile(body), image.size),
            }

        body = await request.body()
        return await decoding(fitted)

    @router.get("/videos/{video}/lanes")
    def lanes(video: str) -> Response:
        return small_file(folder_of(queue, video).lanes, "application/json")

    @router.get("/videos/{video}/sketch")
    def sketch(video: str) -> Response:
        return small_file(folder_of(queue, video).sketch, "image/png")

    @router.get("/videos/{video}/passes/{index}")
    def finished_pass(video: str, index: Annotated[int, PathPart(ge=0, le=limits.JOB_SECONDS)]) -> Response:
        return small_file(folder_of(queue, video).finished_pass(index), "video/mp4")

    @router.get("/videos/{video}/timeline")
    def timeline(video: str) -> JSONResponse:
        return JSONResponse(timeline_of(queue.files(completed_entry(queue, video).id)))

    @router.get("/videos/{video}/draft")
    async def draft(video: str, frames: Annotated[int, Query(ge=1)], retake: bool = False) -> Any:
        def drafted() -> dict[str, Any]:
            record = queue.files(completed_entry(queue, video).id).read_record()
            other = differing_names(identity_of(record), queue.worker_state.get("identity") or identity_of(record))
            return draft_of_take(record, frames, retake) | {"other_settings": other}

        return await planning(drafted)

    @router.get("/videos/{video}/evaluation")
    async def evaluation(video: str) -> Response:
        def judged() -> Response:
            from h3run.verdicts.evaluate import evaluate

            files = queue.files(completed_entry(queue, video).id)
            if path.exists():
                return small_file(path, "application/json")
            try:
                publish(path, verdicts := evaluate(files.video).model_dump_json().encode())
            finally:
                if queue.get(video) is None:  # it was deleted meanwhile
                    shutil.rmtree(path.parent, ignore_errors=True)
                    raise HTTPException(404, f"{video} has been deleted")
            return Response(verdicts, media_type="application/json")

        path = (await to_thread.run_sync(folder_of, queue, video)).evaluation
        return await (to_thread.run_sync(judged) if path.exists() else judging(judged))

    return router


def _timeline_without_image(content: bytes) -> Timeline:
    timeline = load_timeline(timeline_fields(content) | {"first_frame": None})
    check_length(timeline)
    return timeline
