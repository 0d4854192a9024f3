"""Verdicts: each stretch of equal clauses against what the camera did in it."""

import math
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import NamedTuple, Self

import numpy as np
from pydantic import BaseModel, computed_field

from h3run.schedule.grid import FPS, SLOT_FRAMES
from h3run.schedule.keys import NO_KEYS, format_keys, keys_by_clause
from h3run.schedule.plan import Plan
from h3run.verdicts.camera import Floats
from h3run.verdicts.criteria import Criteria
from h3run.verdicts.findings import Finding, Observed, Verdict, directions, findings, least_stray
from h3run.verdicts.lag import find_lag
from h3run.verdicts.measure import Measured
from h3run.verdicts.words import LEFT, PAN, in_words

_SHOWN_SHARE = 0.2  # a motion is put in words from this share of the strongest one
_LEAST_TRANSITION_FRAMES = 2
_EASING_DECAY = 0.8  # the most that is left of a motion one frame later, once its key is up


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
        """The travel's direction, in degrees to the left of straight ahead. None if the camera hardly travels."""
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
    keys: str | None
    """None for a written clause that no keys make."""
    verdict: Verdict
    findings: list[Finding]
    motion: Motion | None
    """None where nothing could be followed."""
    horizontal_flow: float
    """The flow summed over the whole stretch, in the video's pixels. Positive is a pan to the left."""
    vertical_flow: float
    """Positive is a tilt up."""
    expansion: float
    """Summed growth. Positive is forward."""


class Asked(NamedTuple):
    clause: str
    frames: range


class Judgement(NamedTuple):
    stretches: list[Stretch]
    lag_frames: int | None


class Coverage(NamedTuple):
    """The shares of a video's frames that lie in stretches that passed or failed."""

    of_all: float
    of_keys_down: float  # 1 if no key is ever down

    @classmethod
    def of(cls, stretches: Sequence[Stretch], video_frames: int) -> Self:
        # A clause of the user's own has no keys, but may ask for as much as any key does.
        acting = [it for it in stretches if it.keys != ""]
        acting_frames = sum(len(range(*it.frames)) for it in acting)
        return cls(_judged_frames(stretches) / video_frames, _judged_frames(acting) / acting_frames if acting else 1)


def _judged_frames(stretches: Iterable[Stretch]) -> int:
    return sum(len(range(*it.frames)) for it in stretches if it.verdict != "undecidable")


def overall(stretches: Iterable[Stretch], coverage: Coverage, criteria: Criteria) -> Verdict:
    """The verdict on a whole video, of which some stretches may be undecidable."""
    if any(stretch.verdict == "fail" for stretch in stretches):
        return "fail"
    return "pass" if min(coverage) >= criteria.least_judged else "undecidable"


def clauses_of(plan: Plan, video_frames: int) -> list[str | None]:
    """Each frame's trained clause, as far as both the plan and the video last. None where it is not known."""
    clauses = [slot.trained_clause if slot else None for slot in plan.frame_slots()[:video_frames]]
    if SLOT_FRAMES < video_frames < plan.num_frames:  # a switch after the video's end may have moved into its last slot
        clauses[-SLOT_FRAMES:] = [clauses[-SLOT_FRAMES - 1]] * SLOT_FRAMES
    return clauses


def stretches_of(clauses: Sequence[str | None]) -> list[Asked]:
    stretches, start = [], 0
    for clause, frames in groupby(clauses):
        end = start + len(list(frames))
        if clause is not None:
            stretches.append(Asked(clause, range(start, end)))
        start = end
    return stretches


def judge(clauses: Sequence[str | None], measured: Measured, criteria: Criteria) -> Judgement:
    """`clauses` has each frame's clause, from frame 0 on."""
    asked, cuts = stretches_of(clauses), measured.cuts()
    speeds = np.where((measured.texture >= criteria.least_texture)[:, None], measured.camera, np.nan)
    speeds[cuts] = np.nan
    switches = sorted({edge for it in asked for edge in (it.frames.start, it.frames.stop)} - {len(speeds)})
    lag = find_lag(switches, speeds[: len(clauses)], criteria.most_lag_frames)
    # A stretch's motion shows in its frames, moved by the lag.
    shown = [range(max(it.frames.start + (lag or 0), 0), it.frames.stop + (lag or 0)) for it in asked]
    judged = [_judged_part(it.frames, late, len(speeds), criteria) for it, late in zip(asked, shown, strict=True)]
    radius = _orbit_radius(asked, judged, np.where(measured.is_flat[:, None], np.nan, speeds), criteria)
    stretches = []
    for it, late, rows in zip(asked, shown, judged, strict=True):
        if (keys := keys_by_clause().get(it.clause)) is None:
            found = [Finding(action=it.clause, verdict="undecidable", reason="no motion is known for this clause")]
        elif not rows:
            is_short = len(it.frames) < criteria.least_stretch_frames
            reason = "too short to judge" if is_short else "the lag leaves too little of it in the video"
            found = [Finding(action=it.clause, verdict="undecidable", reason=reason)]
        else:
            easing, ends_video = _easing(speeds, late, rows), late.stop >= len(speeds)
            observed = Observed(rows, speeds[rows], measured.is_flat[rows], easing, ends_video, radius)
            found = findings(keys, observed, criteria)
        stretches.append(_stretch(it, found, rows or it.frames, measured, speeds, cuts))
    return Judgement(stretches, lag)


def _judged_part(asked: range, shown: range, video_frames: int, criteria: Criteria) -> range:
    """The frames in which a stretch shows, less its transitions. Empty if it is too short to judge."""
    shown, ends_video = range(shown.start, min(shown.stop, video_frames)), shown.stop >= video_frames
    if min(len(asked), len(shown) + _LEAST_TRANSITION_FRAMES) < criteria.least_stretch_frames:
        return range(0)
    spare = max((len(shown) - criteria.window_frames) // 2, _LEAST_TRANSITION_FRAMES)
    transition = min(criteria.transition_frames, spare)
    return range(max(shown.start + transition, 1), shown.stop - (transition // 2 if ends_video else transition))


def _easing(speeds: Floats, shown: range, rows: range) -> Floats:
    """`Observed.easing`: the speeds just outside the stretch, decaying into it."""
    outside = shown.start - _LEAST_TRANSITION_FRAMES, shown.stop - 1 + _LEAST_TRANSITION_FRAMES
    nearest = np.nan_to_num(speeds[np.clip(outside, 1, len(speeds) - 1)])
    if shown.stop >= len(speeds):
        nearest[1] = 0
    return nearest[:, None] * _EASING_DECAY ** np.abs(np.subtract.outer(outside, rows))[..., None]


def _orbit_radius(asked: Sequence[Asked], judged: Sequence[range], speeds: Floats, criteria: Criteria) -> float | None:
    """How far the camera travels for each radian of a pan that has no strafe. None if the video shows no such pan."""
    axes = (directions(keys_by_clause().get(it.clause, NO_KEYS)) for it in asked)
    frames = [frame for way, rows in zip(axes, judged, strict=True) if way[PAN] and not way[LEFT] for frame in rows]
    pans = speeds[frames][np.abs(speeds[frames, PAN]) > least_stray(PAN, criteria)]
    return max(float(np.median(-pans[:, LEFT] / pans[:, PAN])), 0) if len(pans) >= criteria.window_frames else None


def _stretch(
    asked: Asked, found: list[Finding], rows: range, measured: Measured, speeds: Floats, cuts: list[int]
) -> Stretch:
    (clause, frames), speeds, is_flat = asked, speeds[rows], measured.is_flat[rows]
    if own_cuts := [f"{cut / FPS:.2f}" for cut in cuts if cut in frames]:
        found.append(Finding(action="no cut", verdict="fail", reason=f"a hard cut at {', '.join(own_cuts[:5])} s"))

    verdicts, is_seen = {finding.verdict for finding in found}, np.isfinite(speeds[:, 0])
    right, down, growth, _ = measured.flow[frames].sum(0).tolist()
    return Stretch(
        frames=(frames.start, frames.stop),
        clause=clause,
        keys=format_keys(keys_by_clause()[clause]) if clause in keys_by_clause() else None,
        verdict="fail" if "fail" in verdicts else "pass" if verdicts == {"pass"} else "undecidable",
        findings=found,
        motion=Motion.of(speeds[is_seen].mean(0), bool(is_flat[is_seen].mean() > 0.5)) if is_seen.any() else None,
        horizontal_flow=round(right * measured.width, 2),
        vertical_flow=round(down * measured.width, 2),
        expansion=round(growth, 4),
    )


def by_slot(plan: Plan, speeds: Floats) -> list[list[float]]:
    """Each shown slot's mean speeds, with 0 where they are not known. Frame 0 has no speed, and takes frame 1's."""
    known = np.nan_to_num(speeds)
    spans = [(max(slot.frames[0], 1), max(slot.frames[1], 2)) for slot in plan.shown_slots()]
    return [(known[start:end].sum(0) / max(len(known[start:end]), 1)).round(4).tolist() for start, end in spans]
