"""Check a video against its record. Needs no weights and no GPU."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal

from h3run import limits
from h3run.checks import Check
from h3run.errors import InputError
from h3run.files import file_sha256, json_sha256
from h3run.loader.pin import load_pin
from h3run.media.video import Streams, embedded_record, streams_of
from h3run.record.record import CHECKSUM, Record, mask_hashes, parse_record
from h3run.record.run_files import RunFiles
from h3run.routing.layout import Layout, audio_steps
from h3run.routing.patch import Patch
from h3run.schedule import grid
from h3run.schedule.images import load_image, pixels_sha256
from h3run.schedule.keys import clause_for, parse_keys
from h3run.schedule.planner import plan_from
from h3run.schedule.sections import sections_of
from h3run.schedule.timeline import Defaults

Status = Literal["holds", "fails", "not checked"]
Finding = tuple[Status, str]


def verify(video: str | Path) -> list[Check]:
    files = RunFiles(Path(video))
    if not files.video.is_file():
        raise InputError(f"{files.video} is not a file")
    record = files.read_record()
    checks: dict[str, Callable[[], Finding]] = {
        "video": lambda: _video(files, record),
        "record": lambda: _record(files, record),
        **{name.replace("_", " "): partial(_image, files, record, name) for name in record.request.image_sha256s},
        "clauses": lambda: _clauses(record),
        "mask": lambda: _mask(record),
        "pin": lambda: _pin(record),
    }
    return [Check(name, *_unless_unreadable(check)) for name, check in checks.items()]


def _unless_unreadable(check: Callable[[], Finding]) -> Finding:
    try:
        return check()
    except InputError as error:
        return "fails", str(error)


def is_verified(checks: Sequence[Check]) -> bool:
    """Nothing fails, and the video itself was checked."""
    return checks[0].status == "holds" and all(check.status != "fails" for check in checks)


def own_record(video: Path) -> tuple[Record | None, bool]:
    """A video's record, unless it has none or was cut, flipped or replaced since; and whether a hash proves that."""
    files = RunFiles(video)
    record = files.read_record() if embedded_record(video) or files.record.is_file() else None
    match = record and _pictures_match(video, record)
    return (None, False) if match is False else (record, bool(match))


def _pictures_match(video: Path, record: Record) -> bool | None:
    """None if nothing speaks against it, but the record has no hash to tell by: inside a video, format 1 has none."""
    if record.result.video_sha256 and record.result.video_sha256 == file_sha256(video):
        return True
    return _streams_match(streams_of(video), record)


def _streams_match(streams: Streams, record: Record) -> bool | None:
    if record.result.pictures_sha256:
        return streams.pictures_sha256 == record.result.pictures_sha256
    size = record.timeline.size(Defaults())
    is_possible = record.result.status == "ok" and (streams.frames, streams.size) == (record.plan.num_frames, size)
    return None if is_possible and not record.result.video_sha256 else False


def _video(files: RunFiles, record: Record) -> Finding:
    if files.record.is_file():
        if file_sha256(files.video) != record.result.video_sha256:
            return "fails", "its SHA-256 is not the recorded one"
        return "holds", "its SHA-256 is the recorded one"
    streams = streams_of(files.video)
    if (match := _streams_match(streams, record)) is None:
        return "not checked", f"its hash is kept only in {files.record.name}, which is not here"
    if not match or streams.sound_sha256 != record.result.sound_sha256:
        return "fails", "it was cut, changed or encoded again after the record inside it was written"
    return "holds", "its pictures and sound have the hashes that are recorded inside it"


def _record(files: RunFiles, record: Record) -> Finding:
    if not files.record.is_file():
        return "not checked", "there is only the copy inside the video"
    fields, inside = json.loads(files.record.read_bytes()), embedded_record(files.video)
    has_checksum = record.upgraded_from != 1  # format 1 was checked by its copy inside the video
    if has_checksum and fields.pop(CHECKSUM, None) != json_sha256(fields):
        return "fails", "it was changed after it was written: its checksum is wrong"
    if has_checksum and inside is None:
        return "holds", "its checksum is right"
    if inside is None or parse_record(inside).without_paths() != record.without_paths().with_result(video_sha256=None):
        return "fails", "the copy inside the video is missing, or differs from the one beside it"
    return "holds", "the copies inside and beside the video agree"


def _image(files: RunFiles, record: Record, name: str) -> Finding:
    if not (path := files.images[name]).is_file():
        return "not checked", f"{path.name} is not here"
    size = record.timeline.size(Defaults())
    if pixels_sha256(load_image(path, size, name)) != record.request.image_sha256s[name]:
        return "fails", "its pixels are not those that the model saw"
    return "holds", "its pixels are those that the model saw"


def _clauses(record: Record) -> Finding:
    sections, planned = sections_of(record.timeline, record.kept_frames), plan_from(record.timeline, record.kept_frames)
    expected = planned.clauses
    if record.seed != sections[0].seed:
        return "fails", f"the record's seed is {record.seed}, but its timeline's is {sections[0].seed}"
    # Before format 3, speech was asked for again in every pass. A replay of such a video still does that.
    written = [section.prompt for section in sections for _ in range(section.length.passes)]
    for index, (made, asked, prompt) in enumerate(zip(record.result.passes, planned.chain, written, strict=False)):
        tried = [attempt.seed for attempt in made.attempts] or [made.seed]
        is_seeded = made.seed in tried and tried == [grid.attempt_seed(asked.seed, it) for it in range(len(tried))]
        if not is_seeded or made.frames[0] != asked.frames[0] or made.prompt not in (asked.prompt, prompt):
            return "fails", f"pass {index} has another seed or prompt than its timeline gives it, or starts elsewhere"
    wording = record.timeline.wording
    for slot in record.parent.slots if record.parent else ():
        # A take may have another wording than the frames that it keeps, and theirs is not recorded.
        is_other = not wording and slot.keys and slot.clause != clause_for(parse_keys(slot.keys))
        if slot.frames[1] > record.kept_frames or is_other:
            return "fails", f"the kept slot at frame {slot.frames[0]} is past the cut, or its keys give another clause"
    for recorded in (record.clauses, record.plan.clauses):
        if len(recorded) != len(expected):
            return "fails", f"the timeline gives {len(expected)} clauses, but the record has {len(recorded)}"
        for index, (ours, theirs) in enumerate(zip(expected, recorded, strict=True)):
            if ours != theirs:
                return "fails", f"clause {index} should be {ours!r}, but the record has {theirs!r}"
    return "holds", f"the timeline gives the recorded {len(expected)} clauses"


def _mask(record: Record) -> Finding:
    """Token counts come from the record, since no tokenizer is at hand. The rest comes from the timeline."""
    patch = Patch.parse(record.request.patch, record.request.patch_text)
    if patch.sha256 != record.build.patch_sha256:
        return "fails", "the recorded patch does not have the recorded hash"
    timeline = record.timeline
    planned, (width, height) = plan_from(timeline, record.kept_frames), timeline.size(Defaults())
    positive = [branch for branch in record.routing if branch.branch == "positive"]
    if len(positive) != planned.passes or mask_hashes(positive, planned.passes) != record.mask_sha256:
        return "fails", "mask_sha256 is not what the probe saw on each pass"

    hashes: dict[Layout, str | None] = {}
    rows_of_clause: dict[str, int] = {}
    for index, branch in enumerate(positive):
        layout, clauses = branch.layout.as_layout(), planned.clauses_of(index)
        frames = planned.chain[index].pass_frames
        expected = replace(
            layout,
            slots=grid.slot_count(frames),
            rows_high=height // grid.ROW_PIXELS,
            rows_wide=width // grid.ROW_PIXELS,
            audio_steps=audio_steps(frames),
            clause_rows=tuple(map(rows_of_clause.setdefault, clauses, layout.clause_rows)),
        )
        plausible = min(layout.group_sizes) > 0 and layout.rows <= 2 * limits.PASS_VIDEO_ROWS
        has_last_frame = timeline.last_frame is not None and index == planned.passes - 1
        plausible &= bool(layout.last_vision_rows) == has_last_frame
        if layout != expected or len(layout.clause_rows) != len(clauses) or not plausible:
            return "fails", f"the rows of pass {index} do not fit the timeline"
        if layout not in hashes:
            hashes[layout] = layout.mask_sha256(patch.rules.reads)
        if hashes[layout] != branch.mask_sha256:
            return "fails", f"the patch gives pass {index} another mask than the recorded one"
    return "holds", "the patch gives the recorded mask" if planned.clauses else "there are no clauses, and no mask"


def _pin(record: Record) -> Finding:
    build, pin = record.build, load_pin()
    if json_sha256(build.weight_files) != build.weights_sha256:
        return "fails", "weights_sha256 is not the hash of the listed files"
    if not build.pinned:
        return "not checked", "the run used its own model, LoRA or patch, or could not compare them with the pin"
    pinned = {"upstream_commit": pin.upstream_commit, "lora_sha256": pin.lora.sha256, "patch_sha256": pin.patch_sha256}
    if differing := [name for name, value in pinned.items() if getattr(build, name) != value]:
        return "fails", f"the record says pinned, but its {' and '.join(differing)} are not this build's pin"
    return "holds", f"commit {pin.upstream_commit[:7]}, its LoRA and its patch; the run checked the base model"
