"""Verdicts: each stretch of equal clauses against the flow that it asks for."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Literal

import numpy as np
from pydantic import BaseModel, Field

from h3run.documents import Document
from h3run.experiment.flow import Floats, Flow
from h3run.schedule.keys import MOTIONS, PANS, TILTS, KeyState, keys_by_clause
from h3run.schedule.plan import Plan, Slot

Verdict = Literal["pass", "fail", "undecidable"]

# For each key: the flow that shows it, its sign, and that flow in words.
_EXPECTED = {
    "J": ("right", 1, "the scene slides right"),
    "L": ("right", -1, "the scene slides left"),
    "K": ("down", 1, "the scene slides down"),
    "I": ("down", -1, "the scene slides up"),
    "W": ("expansion", 1, "the scene expands"),
    "S": ("expansion", -1, "the scene contracts"),
    "A": ("right", 1, "the scene slides right"),
    "D": ("right", -1, "the scene slides left"),
}


class Criteria(Document):
    """Speeds are picture widths a second; for expansion, growth a second."""

    least_turn: float = Field(0.02, gt=0)
    """A pan or tilt that is slower has stayed put."""
    least_movement: float = Field(0.01, gt=0)
    """The same for walking and strafing."""
    most_drift: float = Field(0.03, gt=0)
    """A steady camera that is faster has moved."""
    least_texture: float = Field(0.1, gt=0, le=1)
    """The share of the picture that must be able to show movement."""
    transition_frames: int = Field(6, ge=0)
    """Frames on each side of a switch that are not judged."""
    window_frames: int = Field(6, ge=1)
    """The least that can be judged. So many frames next to a transition must already, or still, be right."""


class Finding(BaseModel, frozen=True):
    action: str
    verdict: Verdict
    reason: str
    proxy: str | None = None
    """For the man's own movement, which flow cannot see: what stands in for it."""


class Stretch(BaseModel, frozen=True):
    frames: tuple[int, int]
    clause: str
    verdict: Verdict
    findings: list[Finding]
    horizontal_flow: float
    """Summed over the whole stretch, in the video's pixels. Positive is a pan to the left."""
    vertical_flow: float
    """Positive is a tilt up."""
    expansion: float
    """Summed growth. Positive is forward."""


def overall(verdicts: Iterable[Verdict]) -> Verdict:
    found = set(verdicts)
    return "fail" if "fail" in found else "pass" if "pass" in found else "undecidable"


def judge(plan: Plan, flow: Flow, criteria: Criteria) -> list[Stretch]:
    runs = [list(run) for _, run in groupby(plan.shown_slots(), key=lambda slot: slot.clause)]
    return [_stretch(run, plan.num_frames, flow, criteria) for run in runs]


def _stretch(slots: list[Slot], video_frames: int, flow: Flow, criteria: Criteria) -> Stretch:
    start, end, clause = slots[0].frames[0], min(slots[-1].frames[1], video_frames), slots[0].clause
    after_switch, before_switch = start > 0, end < video_frames
    first, last = start + criteria.transition_frames * after_switch, end - criteria.transition_frames * before_switch
    windows = {"": (first, last)}
    if after_switch:
        windows["just after the switch, "] = (first, first + criteria.window_frames)
    if before_switch:
        windows["just before the next switch, "] = (last - criteria.window_frames, last)

    if clause not in keys_by_clause():
        findings = [Finding(action=clause, verdict="undecidable", reason="no flow is known for this clause")]
    elif last - first < criteria.window_frames or not all(flow.between(*span).any() for span in windows.values()):
        findings = [Finding(action=clause, verdict="undecidable", reason="too short to judge")]
    else:
        findings = list(_findings(keys_by_clause()[clause], windows, flow, criteria))
    return Stretch(
        frames=(start, end),
        clause=clause,
        verdict=overall(finding.verdict for finding in findings),
        findings=findings,
        horizontal_flow=round(flow.pixels(flow.right, start, end), 2),
        vertical_flow=round(flow.pixels(flow.down, start, end), 2),
        expansion=round(flow.pixels(flow.expansion, start, end) / flow.width, 4),
    )


def _findings(keys: KeyState, windows: dict[str, tuple[int, int]], flow: Flow, criteria: Criteria) -> Iterator[Finding]:
    def mean(values: Floats, window: str = "") -> float:
        return float(values[flow.between(*windows[window])].mean())

    across, down = (mean(share) for share in flow.texture.T)
    texture = {"right": across, "down": down, "expansion": max(across, down)}
    featureless = "the scene has too little texture to show it"

    if not keys:
        drift = max(abs(mean(values)) for values in (flow.right, flow.down, flow.expansion))
        verdict: Verdict = "pass" if drift <= criteria.most_drift else "fail"
        reason = f"the scene moves at {drift:.3f}, and up to {criteria.most_drift:g} is steady"
        if max(across, down) < criteria.least_texture:
            verdict, reason = "undecidable", featureless
        yield Finding(action="holds steady", verdict=verdict, reason=reason)

    turns = PANS | TILTS
    for key, action in (turns | MOTIONS).items():
        if key not in keys:
            continue
        component, sign, sight = _EXPECTED[key]
        if key in MOTIONS and keys & turns.keys():
            verdict, reason = "undecidable", "the camera also turns"
        elif texture[component] < criteria.least_texture:
            verdict, reason = "undecidable", featureless
        else:
            speeds = {window: sign * mean(getattr(flow, component), window) for window in windows}
            verdict, reason = _by_speed(speeds, criteria.least_turn if key in turns else criteria.least_movement, sight)
        proxy = f"{sight} as the camera follows him" if key in MOTIONS else None
        yield Finding(action=action, verdict=verdict, reason=reason, proxy=proxy)


def _by_speed(speeds: dict[str, float], least: float, sight: str) -> tuple[Verdict, str]:
    for window, speed in speeds.items():
        if not speed >= least:
            seen = "goes the other way" if speed <= -least else "stays put"
            return "fail", f"{window}the scene {seen} ({speed:+.3f}, where {least:g} is needed)"
    return "pass", f"{sight} at {speeds['']:.3f}"


def flow_by_slot(plan: Plan, flow: Flow) -> list[tuple[float, float, float]]:
    """Each shown slot's mean speed right, down and outward. The first frame has none, and takes the next one's."""
    starts = [max(slot.frames[0], 1) for slot in plan.shown_slots()]
    ends = [max(slot.frames[1], 2) for slot in plan.shown_slots()]
    speeds = np.stack([flow.right, flow.down, flow.expansion], 1)
    bounds = zip(np.searchsorted(flow.frames, starts), np.searchsorted(flow.frames, ends), strict=True)
    return [tuple((speeds[first:end].sum(0) / max(end - first, 1)).round(4).tolist()) for first, end in bounds]
