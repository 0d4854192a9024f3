"""Records of earlier formats, brought to today's as they are read. Their files are never rewritten."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby
from typing import Any

from h3run.documents import validate
from h3run.errors import InputError
from h3run.schedule import grid
from h3run.schedule.editing import after_unknown_frames, cue_at, extended, with_cues
from h3run.schedule.keys import format_keys, keys_by_clause
from h3run.schedule.timeline import Timeline

FORMAT = 3

Fields = dict[str, Any]


def upgrade(fields: Fields) -> Fields:
    stored = fields["format"]
    if stored not in (1, 2, FORMAT):
        raise InputError(f"the record has format {stored!r}, and this h3run reads up to {FORMAT}: upgrade it")
    if stored == FORMAT:
        return fields
    with suppress(KeyError, IndexError, TypeError, AttributeError):  # validation names what is missing
        build, plan, timeline = fields["build"], fields["plan"], fields["request"]["timeline"]
        build["compute_sha256"] = build["source_sha256"]
        plan["chain"] = list(_chain(plan, timeline, (fields.get("parent") or {}).get("frames", 0)))
        if stored == 1:
            for made, planned in zip(fields["result"]["passes"], plan["chain"], strict=False):
                attention = build["attention_kernel"].split(" + ")[0]
                made |= {"prompt": planned["prompt"], "frames": planned["frames"], "kernels": {"attention": attention}}
        if parent := fields.get("parent"):
            whole = _whole_timeline(validate(Timeline, timeline), parent)
            parent["cuts"] = [frame for frame in whole.cues_by_frame if frame < parent["frames"]]
            fields["request"]["timeline"] = whole.without_images()
    return fields | {"format": FORMAT, "upgraded_from": stored}


def _chain(plan: Fields, timeline: Fields, kept_frames: int) -> Iterator[Fields]:
    """The passes were evenly spaced, and each had the whole prompt."""
    start, slots = max(kept_frames - 1, 0), len(plan["clauses"]) // max(plan["passes"], 1)
    for index in range(min(plan["passes"], plan["num_frames"])):
        first, end = grid.new_frames(index, plan["passes"], plan["num_frames"] - start)
        yield {
            "frames": (max(start + first, kept_frames), start + end),
            "pass_frames": plan["pass_frames"],
            "slots": (index * slots, (index + 1) * slots),
            "prompt": timeline["prompt"],
            "seed": grid.pass_seed(timeline["seed"], index, kept_frames),
            "is_at_a_cue": bool(kept_frames) and not index,
        }


def _whole_timeline(own: Timeline, parent: Fields) -> Timeline:
    """A take's timeline began at its cut. The part before comes from the kept slots, and its seeds are not known."""
    settings = own.model_dump(include={"steps", "cfg_scale", "width", "height"})
    parts = [(first, validate(Timeline, part | settings)) for first, part in _kept_parts(parent)]
    (first, timeline), *later = [*parts, (parent["frames"], own)]
    whole = after_unknown_frames(timeline, first) if first else timeline
    for frame, part in later:
        prompt, timeline = part.prompt if part.prompt != timeline.prompt or "<d>" in (part.prompt or "") else None, part
        cue = cue_at(frame, prompt=prompt, seed=own.seed if part is own else None)
        whole = with_cues(extended(whole, frame, part), [cue])
    return whole


def _kept_parts(parent: Fields) -> Iterator[tuple[int, Fields]]:
    """A part for each kept pass, but passes that were chained in one run stay together."""
    slots: dict[int, Fields] = {slot["frames"][0]: slot for slot in parent["slots"]}
    runs: list[list[Any]] = []  # a part's first frame, its end, its prompt and its slots
    for made in parent["passes"]:
        (first, end), prompt = made["frames"], made["prompt"]
        own = [slots[frame] for frame in range(first, end) if frame in slots]
        if runs and own and own[0]["pass"]:
            runs[-1][1], runs[-1][3] = end, runs[-1][3] + own
        else:
            runs.append([first, end, prompt, own])
    for first, end, prompt, own in runs:
        yield first, {"prompt": prompt} | _actions(own, first, end)


def _actions(slots: list[Fields], first: int, end: int) -> Fields:
    if not slots or any(slot["clause"] not in keys_by_clause() for slot in slots):
        frames = grid.valid_frame_counts(max(end - max(first - 1, 0), grid.LEAST_DECODED_FRAMES))[-1]
        clauses = [slot["clause"] for slot in (slots[:1] if first else []) + slots]
        return {"clauses": clauses + clauses[-1:] * (grid.slot_count(frames) - len(clauses)), "num_frames": frames}
    frame_keys: list[str] = []
    for slot in slots:
        told = slot["pooled"] or format_keys(keys_by_clause()[slot["clause"]])
        frame_keys += slot.get("raw") or [told] * (slot["frames"][1] - slot["frames"][0])
    segments, start = [], 0
    for keys, equal in groupby(frame_keys):
        segments.append({"start": start, "end": (start := start + len(list(equal))), "keys": keys})
    return {"unit": "frames", "segments": segments}
