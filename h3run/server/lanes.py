"""A plan as the studio draws it, and timelines as it edits them. The page holds none of the rules."""

import base64
import io
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from PIL import Image
from pydantic import BaseModel

from h3run.documents import validate
from h3run.errors import InputError
from h3run.media.frames import first_shown
from h3run.record.record import Parent
from h3run.record.run_files import RunFiles
from h3run.runner.take import segments_of
from h3run.schedule.explain import losses_by_place
from h3run.schedule.grid import FPS
from h3run.schedule.keys import KEYS, keys_by_clause
from h3run.schedule.plan import LOST_INPUT, Plan, Slot
from h3run.schedule.planner import plan
from h3run.schedule.presses import presses_of
from h3run.schedule.timeline import Timeline

_SETTINGS = {"prompt", "seed", "steps", "cfg_scale", "width", "height"}


class Bar(BaseModel):
    key: str
    start: float  # seconds
    end: float


class Words(BaseModel):
    frames: tuple[int, int]
    words: str
    is_lost_input: bool = False


class Lanes(BaseModel):
    """Of a whole video. Where nothing is known of the frames that it keeps, they are empty."""

    frames: int
    kept_frames: int
    passes: int
    pass_frames: int
    slot_starts: list[int]
    joins: list[int]
    bars: list[Bar]
    clauses: list[Words]
    losses: list[Words]
    notes: list[str]


def lanes_of(own: Plan, parent: Parent | None = None) -> Lanes:
    slots = [*(validate(Slot, slot.model_dump()) for slot in (parent.slots if parent else ())), *own.shown_slots()]
    starts = [made.frames[0] for made in parent.passes] if parent else []
    starts += [own.new_frames(index)[0] for index in range(own.passes)]

    def words(run: Sequence[Slot], text: str, is_lost_input: bool = False) -> Words:
        frames = run[0].frames[0], min(run[-1].frames[1], own.num_frames)
        return Words(frames=frames, words=text, is_lost_input=is_lost_input)

    losses = [words(run, text, loss in LOST_INPUT) for loss, text, run in losses_by_place(own)]
    return Lanes(
        frames=own.num_frames,
        kept_frames=own.kept_frames,
        passes=own.passes,
        pass_frames=own.pass_frames,
        slot_starts=[slot.frames[0] for slot in slots],
        joins=[start for start in starts if start],
        bars=list(_bars(slots, own.num_frames)),
        clauses=[words(list(run), clause) for clause, run in groupby(slots, lambda slot: slot.clause)],
        losses=sorted(losses, key=lambda loss: (not loss.is_lost_input, loss.frames)),
        notes=own.notes,
    )


def _bars(slots: Sequence[Slot], frames: int) -> Iterator[Bar]:
    """The keys as the slots have them, so that to plan these again gives the same clauses."""
    held = [slot.pooled or keys_by_clause().get(slot.clause, "") for slot in slots]
    for key in KEYS:
        start = 0
        for is_down, run in groupby(key in keys for keys in held):
            end = start + len(list(run))
            if is_down:
                first, last = slots[start].frames[0], min(slots[end - 1].frames[1], frames)
                yield Bar(key=key, start=round(first / FPS, 6), end=round(last / FPS, 6))
            start = end


def for_editing(timeline: Timeline) -> dict[str, Any]:
    """Its bars, its length in seconds and its settings, with notes on anything that bars cannot say."""
    asked, notes = plan(timeline), []
    if not asked.clauses or any(clause not in keys_by_clause() for clause in asked.clauses):
        raise InputError("this timeline has clauses that no keys make, so the lanes cannot show it")
    settings = timeline.model_dump(include=_SETTINGS, exclude_unset=True, exclude_none=True)
    settings["seed"] = str(timeline.seed)  # JavaScript would round a large one
    settings |= {"num_frames": asked.pass_frames} if timeline.num_frames or timeline.slots or timeline.clauses else {}

    def is_the_same(bars: Sequence[Bar], seconds: float) -> bool:
        segments = [{"start": bar.start, "end": bar.end, "keys": bar.key} for bar in bars]
        if (last := max((bar.end for bar in bars), default=0)) < seconds:
            segments.append({"start": last, "end": seconds, "keys": ""})
        again = plan({"unit": "seconds", "segments": segments, "num_frames": settings.get("num_frames")})
        return again.frame_keys() == asked.frame_keys()

    presses = presses_of(timeline) if timeline.segments else []
    bars = [Bar(key=key, start=press.start, end=press.end) for press in presses for key in sorted(press.keys)]
    seconds = max((press.end for press in presses), default=0)
    if not presses or not is_the_same(bars, seconds):
        bars, seconds = list(_bars(asked.shown_slots(), asked.num_frames)), round(asked.num_frames / FPS, 6)
        if not is_the_same(bars, seconds):
            notes.append(
                "The lanes cannot say all that this file does: some of its briefest presses come out otherwise."
            )
    return {"bars": bars, "seconds": seconds, "settings": settings, "notes": notes}


def timeline_of(files: RunFiles) -> dict[str, Any]:
    """One that `generate` takes, with its image inside. For a take it has the whole video's keys, and its start."""
    record = files.read_record()
    if record.parent is None:
        timeline, image = record.request.timeline, files.first_frame.read_bytes()
    else:
        timeline = {name: value for name, value in record.request.timeline.items() if name in _SETTINGS}
        frame_keys = record.whole_plan().frame_keys()
        if all(keys is None for keys in frame_keys):
            raise InputError("no keys make this video's clauses, so it has no timeline. Its record has the clauses")
        timeline |= segments_of(frame_keys)
        Image.fromarray(first_shown(files.video).pixels()).save(content := io.BytesIO(), "PNG")
        image = content.getvalue()
    actions = {name: value for name, value in timeline.items() if name != "first_frame"}
    return actions | {"first_frame": f"data:image/png;base64,{base64.b64encode(image).decode()}"}
