"""Verdicts: each stretch of equal clauses against what the camera did in it."""

import math
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import NamedTuple, Self

import numpy as np
from pydantic import BaseModel, computed_field

from h3run.schedule.grid import FPS, SLOT_FRAMES
from h3run.schedule.keys import keys_by_clause
from h3run.schedule.plan import Plan
from h3run.verdicts.camera import Floats
from h3run.verdicts.criteria import Criteria
from h3run.verdicts.findings import LEFT, Finding, Verdict, findings, in_words, least_stray
from h3run.verdicts.measure import Measured

_SHOWN_SHARE = 0.2  # of the strongest motion


class Motion(BaseModel, frozen=True):
    """The camera's mean speeds: turns in degrees a second, travel in distances of the near scene a second."""

    pan_left: float
    tilt_up: float
    left: float
    forward: float
    is_flat: bool
    """The picture slid as a whole. The slide is given as a turn, but could be travel."""

    @classmethod
    def of(cls, speeds: Floats, is_flat: bool) -> Self:
        pan, tilt, left, forward = np.r_[np.degrees(speeds[:LEFT]).round(2), speeds[LEFT:].round(4)].tolist()
        return cls(pan_left=pan, tilt_up=tilt, left=left, forward=forward, is_flat=is_flat)

    @property
    def speeds(self) -> Floats:
        return np.array([math.radians(self.pan_left), math.radians(self.tilt_up), self.left, self.forward])

    @property
    def notable_axes(self) -> list[int]:
        sizes = np.abs(self.speeds)
        least = [max(least_stray(axis, Criteria()) / 2, _SHOWN_SHARE * sizes.max()) for axis in range(len(sizes))]
        return np.flatnonzero(sizes > least).tolist()

    @computed_field  # type: ignore[prop-decorator]
    @property
    def heading(self) -> float | None:
        """Of the travel, in degrees to the left of straight ahead. None if there is none to speak of."""
        travels = any(axis >= LEFT for axis in self.notable_axes)
        return round(math.degrees(math.atan2(self.left, self.forward)), 1) if travels else None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def words(self) -> str:
        return (
            ", ".join(in_words(axis, self.speeds[axis], self.is_flat) for axis in self.notable_axes) or "holds steady"
        )


class Stretch(BaseModel, frozen=True):
    frames: tuple[int, int]
    clause: str
    verdict: Verdict
    findings: list[Finding]
    motion: Motion | None
    """None where nothing could be followed."""
    horizontal_flow: float
    """Summed over the whole stretch, in the video's pixels. Positive is a pan to the left."""
    vertical_flow: float
    """Positive is a tilt up."""
    expansion: float
    """Summed growth. Positive is forward."""


class Asked(NamedTuple):
    clause: str
    frames: range
    judged: range


class Coverage(NamedTuple):
    """The shares of a video's frames that lie in stretches that passed or failed."""

    of_all: float
    of_keys_down: float  # 1 if no key is ever down

    @classmethod
    def of(cls, stretches: Sequence[Stretch], video_frames: int) -> Self:
        # A clause of the user's own has no keys, but may ask for as much as any key does.
        acting = [it for it in stretches if keys_by_clause().get(it.clause, True)]
        acting_frames = sum(len(range(*it.frames)) for it in acting)
        return cls(_judged_frames(stretches) / video_frames, _judged_frames(acting) / acting_frames if acting else 1)


def _judged_frames(stretches: Iterable[Stretch]) -> int:
    return sum(len(range(*it.frames)) for it in stretches if it.verdict != "undecidable")


def overall(stretches: Iterable[Stretch], coverage: Coverage, criteria: Criteria) -> Verdict:
    """Of a whole video, where some stretches may be too short to judge."""
    if any(stretch.verdict == "fail" for stretch in stretches):
        return "fail"
    return "pass" if min(coverage) >= criteria.least_judged else "undecidable"


def asked_of(plan: Plan, video_frames: int, criteria: Criteria) -> list[Asked]:
    """The plan's stretches, as far as the video lasts. Frames whose clauses are not known have none."""
    clauses = [slot.clause if slot else None for slot in plan.frame_slots()[:video_frames]]
    if SLOT_FRAMES < video_frames < plan.num_frames:  # what follows its end may have been moved to a slot's start
        clauses[-SLOT_FRAMES:] = [clauses[-SLOT_FRAMES - 1]] * SLOT_FRAMES
    return stretches_of(clauses, video_frames, criteria)


def stretches_of(clauses: Sequence[str | None], video_frames: int, criteria: Criteria) -> list[Asked]:
    stretches, start, transition = [], 0, criteria.transition_frames
    for clause, frames in groupby(clauses):
        end = start + len(list(frames))
        last = end - (transition if end < video_frames else transition // 2)
        if clause is not None:
            stretches.append(Asked(clause, range(start, end), range(max(start + transition, 1), last)))
        start = end
    return stretches


def changes_in(stretches: Sequence[Asked], video_frames: int, criteria: Criteria) -> list[int]:
    """Where to measure afresh, so that a switch that is a little late does not blur what is judged."""
    judged = [it for it in stretches if len(it.judged) >= criteria.window_frames]
    starts = [it.judged.start for it in judged if it.frames.start]
    return starts + [it.judged.stop for it in judged if it.frames.stop < video_frames]


def judge(stretches: Sequence[Asked], measured: Measured, criteria: Criteria) -> list[Stretch]:
    cuts = measured.cuts()
    speeds = np.where((measured.texture >= criteria.least_texture)[:, None], measured.camera, np.nan)
    speeds[cuts] = np.nan
    return [_stretch(asked, measured, speeds, cuts, criteria) for asked in stretches]


def _stretch(asked: Asked, measured: Measured, speeds: Floats, cuts: list[int], criteria: Criteria) -> Stretch:
    clause, frames, judged = asked
    is_long_enough = len(judged) >= criteria.window_frames
    rows = judged if is_long_enough else frames
    speeds, is_flat = speeds[rows], measured.is_flat[rows]
    if clause not in keys_by_clause():
        found = [Finding(action=clause, verdict="undecidable", reason="no motion is known for this clause")]
    elif not is_long_enough:
        found = [Finding(action=clause, verdict="undecidable", reason="too short to judge")]
    else:
        found = findings(
            keys_by_clause()[clause], speeds, is_flat, judged.start, frames.stop == len(measured.flow), criteria
        )
    if own_cuts := [f"{cut / FPS:.2f}" for cut in cuts if cut in frames]:
        found.append(Finding(action="no cut", verdict="fail", reason=f"a hard cut at {', '.join(own_cuts[:5])} s"))

    verdicts, is_seen = {finding.verdict for finding in found}, np.isfinite(speeds[:, 0])
    right, down, growth = measured.flow[frames].sum(0).tolist()
    return Stretch(
        frames=(frames.start, frames.stop),
        clause=clause,
        verdict="fail" if "fail" in verdicts else "pass" if verdicts == {"pass"} else "undecidable",
        findings=found,
        motion=Motion.of(speeds[is_seen].mean(0), bool(is_flat[is_seen].mean() > 0.5)) if is_seen.any() else None,
        horizontal_flow=round(right * measured.width, 2),
        vertical_flow=round(down * measured.width, 2),
        expansion=round(growth, 4),
    )


def by_slot(plan: Plan, speeds: Floats) -> list[list[float]]:
    """Each shown slot's mean, with 0 for what is not known. The first frame has none, and takes the next one's."""
    known = np.nan_to_num(speeds)
    spans = [(max(slot.frames[0], 1), max(slot.frames[1], 2)) for slot in plan.shown_slots()]
    return [(known[start:end].sum(0) / max(len(known[start:end]), 1)).round(4).tolist() for start, end in spans]
