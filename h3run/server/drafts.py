"""Timelines and takes as the studio edits them: bars, a length, cues and settings."""

import base64
import io
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from PIL import Image

from h3run.errors import InputError
from h3run.media.frames import first_shown
from h3run.record.record import Record
from h3run.record.run_files import RunFiles
from h3run.runner.take import SETTINGS, edited_timeline
from h3run.schedule.editing import cue_at
from h3run.schedule.grid import FPS, PASS_STRIDE, TRAINED_FRAMES
from h3run.schedule.planner import plan, plan_from
from h3run.schedule.presses import close_rollover, presses_of
from h3run.schedule.sections import Section, sections_of
from h3run.schedule.timeline import Timeline
from h3run.server.lanes import Bar, told_bars

_INEXACT = "The lanes cannot say all that this timeline does: some of its briefest presses come out otherwise."
_NO_LAST_FRAME = "The studio takes no last frame, so this draft does not end on that picture."


def draft_of_take(record: Record, frames: int, is_retake: bool) -> dict[str, Any]:
    """What `extend` would make from this cut: a retake, or else one pass with no keys yet."""
    if frames > record.plan.num_frames - is_retake:
        raise InputError(f"the video has {record.plan.num_frames} frames, so there is nothing at that cut", "at")
    own = (
        Timeline(preset="still")
        if is_retake
        else Timeline(preset="still", duration=PASS_STRIDE / FPS, seed=record.seed)
    )
    draft = draft_of(edited_timeline(record, frames, own, is_retake), frames)
    if is_retake and record.request.last_frame_sha256:
        draft["notes"].append(_NO_LAST_FRAME)
    return draft


def draft_of(timeline: Timeline, kept_frames: int = 0) -> dict[str, Any]:
    """From the cut on, with times that count from there. Its notes tell of anything that bars cannot say."""
    notes = [] if timeline.last_frame is None else [_NO_LAST_FRAME]
    timeline = timeline.model_copy(update={"last_frame": None})
    sections, asked = sections_of(timeline, kept_frames), plan_from(timeline, kept_frames)
    has_no_clauses = any(not asked.clauses_of(index) for index in range(asked.passes))
    if has_no_clauses or any(slot.told_keys is None for slot in asked.slots):
        raise InputError("this timeline has clauses that no keys make, so the lanes cannot show it")
    first = sections[0]
    shown = {"pass_frames", "wording", *([] if kept_frames else SETTINGS)}  # the lanes depend on those two
    settings = timeline.model_dump(include=shown, exclude_unset=True, exclude_none=True)
    settings |= {"seed": str(first.seed)} | ({"prompt": first.prompt} if first.prompt else {})
    if cues := list(_cues(timeline, kept_frames)):
        settings["cues"] = cues
    is_one_pass = first.actions.num_frames or first.actions.slots or first.actions.clauses
    holds_it_all = not timeline.pass_frames and asked.num_frames - first.start <= asked.pass_frames
    if holds_it_all and (asked.pass_frames != TRAINED_FRAMES or (is_one_pass and not kept_frames)):
        settings["num_frames"] = asked.pass_frames

    def is_the_same(bars: Sequence[Bar], seconds: float) -> bool:
        segments = [{"start": bar.start, "end": bar.end, "keys": bar.key} for bar in bars]
        if (last := max((bar.end for bar in bars), default=0)) < seconds:
            segments.append({"start": last, "end": seconds, "keys": ""})
        again = plan({"unit": "seconds", "segments": segments, **settings}, kept_frames=kept_frames)
        return again.frame_keys() == asked.frame_keys()

    whole_seconds = round((asked.num_frames - kept_frames) / FPS, 6)
    bars = list(_asked_bars(sections, kept_frames))
    seconds = max(it.end for it in presses_of(timeline)) if timeline.segments and not timeline.cues else whole_seconds
    if not is_the_same(bars, seconds):
        told, cut = told_bars(asked.shown_slots(), asked.num_frames), kept_frames / FPS
        bars, seconds = [_bar(bar.key, bar.start - cut, bar.end - cut) for bar in told], whole_seconds
        notes += [] if is_the_same(bars, seconds) else [_INEXACT]
    return {"bars": bars, "seconds": seconds, "settings": settings, "notes": notes}


def _asked_bars(sections: Sequence[Section], kept_frames: int) -> Iterator[Bar]:
    for _, sharing in groupby(sections, lambda section: section.actions_first):
        own = list(sharing)
        presses, origin = presses_of(own[0].actions), (own[0].origin - kept_frames) / FPS
        if kept_frames and own[0].actions.pooled_by == "snap":  # or the cut could part a press from its rollover
            presses = close_rollover(presses, ())[0]
        first, end = (own[0].first - kept_frames) / FPS, (own[-1].end - kept_frames) / FPS
        for press in presses:
            start, stop = max(origin + press.start, first), origin + press.end
            bars = (_bar(key, start, min(stop, end) if own[-1].is_cut_short else stop) for key in sorted(press.keys))
            yield from (bar for bar in bars if bar.start < bar.end)


def _bar(key: str, start: float, end: float) -> Bar:
    return Bar(key=key, start=abs(round(start, 6)), end=round(end, 6))


def _cues(timeline: Timeline, kept_frames: int) -> Iterator[dict[str, Any]]:
    """Seeds are text, since JavaScript would round a large one."""
    for frame, cue in timeline.cues_by_frame.items():
        fields = cue.model_dump(include={"event"} if frame == kept_frames else {"prompt", "event", "seed"})
        given = {name: str(value) for name, value in fields.items() if value is not None}
        if frame > kept_frames or (frame == kept_frames and (given or not kept_frames)):
            yield {"at": cue_at(frame - kept_frames).at} | given


def timeline_of(files: RunFiles) -> dict[str, Any]:
    """The whole video's, which `generate` takes, with its images inside."""
    record = files.read_record()
    images = {name: files.images[name].read_bytes() for name in record.request.image_sha256s}
    if record.parent:
        Image.fromarray(first_shown(files.video).pixels()).save(content := io.BytesIO(), "PNG")
        images["first_frame"] = content.getvalue()
    inside = {name: f"data:image/png;base64,{base64.b64encode(image).decode()}" for name, image in images.items()}
    return record.request.timeline | inside
