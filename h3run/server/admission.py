"""From an order to a job in the queue. All that can be refused is refused here."""

import secrets
import shutil
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from h3run import limits
from h3run.errors import InputError
from h3run.files import json_sha256
from h3run.routing.patch import load_patch
from h3run.runner.shot import Shot
from h3run.runner.take import take
from h3run.schedule import grid
from h3run.schedule.images import pixels_sha256
from h3run.schedule.reading import load_timeline
from h3run.schedule.sections import Section, sections_of
from h3run.schedule.timeline import Defaults, Timeline
from h3run.server.disk import require_space
from h3run.server.job_folder import JobFolder
from h3run.server.lanes import lanes_of
from h3run.server.model_info import ModelInfo
from h3run.server.orders import ShotOrder, TakeOrder
from h3run.server.queue import Entry, Queue

_FORWARD = {"preset": "forward"}
_USUAL = Defaults()


def admit_shot(queue: Queue, model: ModelInfo, order: ShotOrder) -> Entry:
    timeline = load_timeline(_FORWARD if order.timeline is None else order.timeline, **order.overrides)
    if timeline.prompt is None and not timeline.cues:
        raise InputError("prompt: is missing", "prompt")
    if timeline.first_frame is None:
        raise InputError("input_reference: is missing. Send the image to start from", "input_reference")
    check_work(timeline := timeline.with_defaults(model.defaults), attempts=order.attempts)
    shot = Shot(timeline, attempts=order.attempts).check()
    return _add(queue, model, shot, None, lambda folder: folder.write_shot(shot))


def admit_take(queue: Queue, model: ModelInfo, order: TakeOrder) -> Entry:
    timeline = _FORWARD if order.timeline is None and order.seconds is not None else order.timeline
    if timeline is not None:
        timeline = timeline | {"first_frame": None}
        check_length(load_timeline(timeline, **order.overrides).model_copy(update={"last_frame": None}))
    parent = queue.files(order.video)
    try:
        shot = take(parent.video, order.at, timeline, model.defaults, model.has_turbo, **order.overrides)
    except InputError as error:
        message = str(error).replace(str(parent.video), order.video)
        raise InputError(message.replace(f"{parent.video.parent}/", ""), error.setting) from None
    check_work(shot.timeline, shot.kept_frames, order.attempts)
    shot = shot.with_attempts(order.attempts)
    if not order.allow_different_weights and (identity := queue.worker_state.get("identity")):
        shot.require_model(identity)  # until the weights are hashed, only the worker can tell, at the job's turn
    # The job's folder keeps any last frame as a file.
    asked = {
        "timeline": timeline and timeline | {"last_frame": None},
        "overrides": order.overrides | {"last_frame": None},
    }
    asked |= order.model_dump(include={"at", "allow_different_weights"})
    return _add(queue, model, shot, order.video, lambda folder: folder.write_take(shot, parent, asked))


def check_length(timeline: Timeline, kept_frames: int = 0) -> list[Section]:
    sections = sections_of(timeline, kept_frames)
    if (seconds := (sections[-1].end - kept_frames) / grid.FPS) > limits.JOB_SECONDS:
        raise InputError(
            f"timeline: it lasts {seconds:.0f} s, and one job is limited to {limits.JOB_SECONDS} s", "timeline"
        )
    return sections


def check_work(timeline: Timeline, kept_frames: int = 0, attempts: int = 1) -> None:
    (width, height), work = timeline.size(_USUAL), 0.0
    steps = (timeline.steps or _USUAL.steps) / _USUAL.steps * (1 if timeline.cfg_scale == 1 else 2)
    for length in (section.length for section in check_length(timeline, kept_frames)):
        rows = length.pass_frames * width * height / (grid.TRAINED_FRAMES * _USUAL.width * _USUAL.height)
        # About two fifths of a usual step is attention, which grows with the square of the rows.
        work += attempts * length.passes * steps * (0.6 * rows + 0.4 * rows**2)
    if work > limits.JOB_WORK:
        raise InputError(
            f"timeline: this is as much work as {work:.0f} passes of 832×480 at 50 steps, and one job is limited to "
            f"{limits.JOB_WORK}. Ask for fewer seconds, steps, pixels or attempts, and extend the video afterwards",
            "timeline",
        )


def _add(queue: Queue, model: ModelInfo, shot: Shot, parent: str | None, write: Callable[[JobFolder], None]) -> Entry:
    if shot.has_written_clauses and (configs := queue.worker_state.get("configs")):
        rules = load_patch(model.patch).rules
        for index, planned in enumerate(shot.plan.chain):
            texts = planned.prompt, shot.first_frame, shot.plan.clauses_of(index)
            tokens = _tokenizer(Path(configs)).branch(*texts, planned.pass_frames)
            tokens.layout.check_clauses(rules)
    name, plan = f"video_{secrets.token_hex(12)}", shot.plan
    settings = shot.timeline.model_dump(mode="json", include={"steps", "cfg_scale"})
    prompts = [(planned.frames, planned.prompt) for planned in plan.chain]
    facts = {
        "model": model.name,
        "prompt": shot.prompt,
        "seconds": f"{round(plan.num_frames / grid.FPS, 3):g}",
        "size": "{}x{}".format(*shot.first_frame.size),
        "seed": shot.seed,
        "frames": plan.num_frames,
        "kept_frames": plan.kept_frames,
        "passes": plan.passes,
        "remixed_from_video_id": parent,
        "family": json_sha256(
            [parent, plan.num_frames, plan.clauses, prompts, settings, *map(pixels_sha256, shot.images.values())]
        )[:16],
        "notes": shot.remarks,
    }
    model_id = next(iter(queue.worker_state.get("model_ids", ())), None) or model.files_id()
    require_space(queue.own_folder, shot.disk_bytes)
    folder = JobFolder(queue.folder(name))
    try:
        folder.path.mkdir()
        write(folder)
        folder.lanes.write_text(lanes_of(plan, shot.parent).model_dump_json(), encoding="utf-8")
        return queue.add(name, facts | settings, model_id)
    except BaseException:
        shutil.rmtree(folder.path, ignore_errors=True)
        raise


@cache
def _tokenizer(configs: Path) -> Any:
    """Only written clauses can be too short, so only they pay for this import."""
    from h3run.model.tokens import Tokenizer

    return Tokenizer(configs)
