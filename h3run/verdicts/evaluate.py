"""Did a video follow its timeline, and if not, whose fault is it?"""

from itertools import groupby
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from h3run.documents import errors_in
from h3run.errors import InputError
from h3run.loader.pin import load_pin
from h3run.media.prefix import last_frame_before
from h3run.progress import Progress, silent
from h3run.record.record import Record
from h3run.record.run_files import AnyVideo, as_file
from h3run.record.verify import own_record
from h3run.schedule.explain import describe_lost_input
from h3run.schedule.grid import FPS, SLOT_FRAMES
from h3run.schedule.plan import Plan
from h3run.schedule.planner import plan
from h3run.schedule.reading import TimelineSource, load_timeline, place_of
from h3run.verdicts.criteria import Criteria
from h3run.verdicts.findings import Verdict
from h3run.verdicts.judge import Coverage, Stretch, by_slot, clauses_of, judge, overall, stretches_of
from h3run.verdicts.measure import measure

Suspect = Literal["input", "mechanism", "model"]
Standing = Literal["cleared", "at fault", "not checked"]

_PAUSE = 0.6  # a join is a pause if its movement is under this share of the movement around it


class Evidence(BaseModel, frozen=True):
    suspect: Suspect
    standing: Standing
    reason: str


class Pause(BaseModel, frozen=True):
    frame: int
    share: float
    """The movement at this join, as a share of the movement around it."""


class Evaluation(BaseModel, frozen=True):
    verdict: Verdict
    judged: float
    """The share of the frames that lie in stretches that passed or failed."""
    lag_frames: int | None
    """By how many frames the motion follows the keys. None where the video does not show it."""
    blame: Suspect | None
    """The first suspect that is at fault."""
    evidence: list[Evidence]
    stretches: list[Stretch]
    cuts: list[int]
    pauses: list[Pause]
    notes: list[str]
    frames: int
    """The video's length. All frame numbers here count 24 frames a second."""
    slot_flow: list[list[float]]
    """Each slot's flow: right, down and outward, in picture widths a second."""
    slot_motion: list[list[float]]
    """Each slot's camera: pan left and tilt up in radians a second, then left and forward in `Motion`'s units."""
    criteria: Criteria
    model_notice: str | None

    @property
    def lag_in_words(self) -> str:
        if (lag := self.lag_frames) is None:
            return "none was found, so 0 frames is assumed"
        frames = f"{abs(lag)} {'frame' if abs(lag) == 1 else 'frames'} ({abs(lag) / FPS:.2f} s)"
        return f"the motion {'leads' if lag < 0 else 'follows'} the keys by {frames}"


def evaluate(
    video: AnyVideo,
    timeline: TimelineSource | None = None,
    criteria: Criteria | None = None,
    progress: Progress = silent,
) -> Evaluation:
    """Judge a video against `timeline`, or without one, against the plan in its own record."""
    with as_file(video) as path:
        return evaluate_with_plan(path, timeline, criteria or Criteria(), progress)[0]


def evaluate_with_plan(
    video: Path, timeline: TimelineSource | None, criteria: Criteria, progress: Progress
) -> tuple[Evaluation, Plan]:
    record, is_proven = own_record(video)
    frames = record.plan.num_frames if record else last_frame_before(video, None)[1]
    if timeline is not None:
        planned = _plan_for(timeline, frames, record)
    elif record:
        planned = record.whole_plan()
    else:
        raise InputError(f"{video} has no record that matches it: say what it should show with `timeline`")

    joins = record.joins if record else [planned.new_frames(index)[0] for index in range(1, planned.passes)]
    measured = measure(video, frames, joins, progress)
    stretches, lag_frames = judge(clauses_of(planned, frames), measured, criteria)
    as_worded = {slot.trained_clause: slot.clause for slot in planned.shown_slots()}
    stretches = [it.model_copy(update={"clause": as_worded[it.clause]}) for it in stretches]
    coverage = Coverage.of(stretches, frames)
    verdict = overall(stretches, coverage, criteria)
    if verdict == "pass" and _misses_an_action(planned, frames, criteria):
        verdict = "undecidable"
    # Beside a switch, the motion may slow because the keys asked it to.
    margin, lag = criteria.transition_frames, lag_frames or 0
    steady = [range(it.frames[0] + margin, it.frames[1] - margin) for it in stretches]
    slowing = {it: measured.slowing_at(it) for held in steady for it in joins if it - lag in held and it < frames}
    pauses = [Pause(frame=join, share=round(share, 2)) for join, share in slowing.items() if share < _PAUSE]

    # The record's probe speaks only for the frames that its run made.
    failing_ends = [stretch.frames[1] for stretch in stretches if stretch.verdict == "fail"]
    is_probed = record and is_proven and max(failing_ends, default=frames) > record.kept_frames
    evidence = [_input(planned, record, stretches), _mechanism(record if is_probed else None, verdict)]
    evidence.append(_model(verdict, evidence))
    return Evaluation(
        verdict=verdict,
        judged=coverage.of_all,
        lag_frames=lag_frames,
        blame=next((item.suspect for item in evidence if item.standing == "at fault"), None),
        evidence=evidence,
        stretches=stretches,
        cuts=measured.cuts(),
        pauses=pauses,
        notes=_coverage_notes(coverage, verdict, criteria) + _notes(planned, frames, pauses),
        frames=frames,
        slot_flow=by_slot(planned, measured.flow[:, :3] * FPS),
        slot_motion=by_slot(planned, measured.camera),
        criteria=criteria,
        model_notice=record.build.model_notice if record else None,
    ), planned


def _plan_for(source: TimelineSource, frames: int, record: Record | None) -> Plan:
    """A preset with no length is held throughout. An extension's own timeline starts at its cut."""
    timeline = load_timeline(source)
    with errors_in(place_of(source)):
        if record and record.parent and plan(timeline, kept_frames=record.kept_frames).num_frames == frames:
            return plan(timeline, kept_frames=record.kept_frames)
        if timeline.preset and not (timeline.duration or timeline.num_frames):
            return plan(load_timeline(timeline, duration=frames / FPS))
        return plan(timeline)


def _misses_an_action(planned: Plan, frames: int, criteria: Criteria) -> bool:
    """Whether the video ends before a stretch that was asked for, and is long enough to judge."""

    def judged(until: int) -> int:
        return sum(len(it.frames) >= criteria.least_stretch_frames for it in stretches_of(clauses_of(planned, until)))

    return judged(frames) < judged(planned.num_frames - planned.padding_frames)


def _coverage_notes(coverage: Coverage, verdict: Verdict, criteria: Criteria) -> list[str]:
    if verdict == "fail" or min(coverage) >= criteria.least_judged:
        return []
    which = "frames with keys down" if coverage.of_keys_down < coverage.of_all else "frames"
    judged, needed = in_percent(min(coverage)), in_percent(criteria.least_judged)
    return [f"{judged} of the {which} could be judged. For the video to pass, {needed} must be."]


def in_percent(share: float) -> str:
    """A share as a percentage, rounded down, so that one that falls short never reads as enough."""
    return f"{int(round(share * 100, 6))}%"


def _notes(planned: Plan, frames: int, pauses: list[Pause]) -> list[str]:
    notes = [f"At the join at {it.frame / FPS:.2f} s the motion falls to {it.share:.0%} for a frame." for it in pauses]
    asked_frames = planned.num_frames - planned.padding_frames
    if not asked_frames - SLOT_FRAMES <= frames <= planned.num_frames + SLOT_FRAMES:
        notes.append(
            f"The video lasts {frames / FPS:.2f} s and the timeline {asked_frames / FPS:.2f} s. "
            f"Only the first {min(frames, planned.num_frames) / FPS:.2f} s are judged."
        )
    return notes


def _was_told_otherwise(record: Record, planned: Plan) -> bool:
    pairs = zip(record.whole_plan().frame_slots(), planned.frame_slots(), strict=False)
    differs = [bool(told and asked and told.trained_clause != asked.trained_clause) for told, asked in pairs]
    slack = SLOT_FRAMES if record.parent else 0  # after a cut, slots start elsewhere
    return any(is_other and len(list(frames)) > slack for is_other, frames in groupby(differs))


def _input(planned: Plan, record: Record | None, stretches: list[Stretch]) -> Evidence:
    def evidence(standing: Standing, reason: str) -> Evidence:
        return Evidence(suspect="input", standing=standing, reason=reason)

    if record and _was_told_otherwise(record, planned):
        return evidence("at fault", "the video was made from other clauses than this timeline's")
    lossy = [slot for slot in planned.shown_slots() if slot.lost_input]
    if not lossy:
        return evidence("cleared", "no keys were cancelled, merged or dropped")
    failed = [stretch.frames for stretch in stretches if stretch.verdict == "fail"]
    # A loss explains a failure only where it is in or beside the stretch that failed.
    near = [slot for slot in lossy if any(slot.frames[0] <= end and slot.frames[1] >= start for start, end in failed)]
    first = (near or lossy)[0]
    found = f"at {first.frames[0] / FPS:.2f} s {describe_lost_input(first)}"
    if failed and not near:
        return evidence("cleared", f"{found}, but that is away from what failed")
    return evidence("at fault", f"{found}; `h3run plan` shows every loss")


def _mechanism(record: Record | None, verdict: Verdict) -> Evidence:
    def evidence(standing: Standing, reason: str) -> Evidence:
        return Evidence(suspect="mechanism", standing=standing, reason=reason)

    if record is None or not record.routing:
        return evidence("not checked", "there is no record of a probe that is known to be this video's")
    departures = {
        "no clauses": not record.clauses,
        f"the patch {record.request.patch}": record.build.patch_sha256 != load_pin().patch_sha256,
        "another wording": any(slot.clause != slot.trained_clause for slot in record.whole_plan().slots),
        "no LoRA": record.build.lora_sha256 is None,
    }
    if found := " and ".join(name for name, present in departures.items() if present):
        return evidence("at fault" if verdict == "fail" else "not checked", f"the run had {found}")
    return evidence("cleared", "the probe saw Single-Egress routing on every pass")


def _model(verdict: Verdict, earlier: list[Evidence]) -> Evidence:
    if verdict == "pass":
        return Evidence(suspect="model", standing="cleared", reason="the video follows the clauses")
    if verdict == "undecidable":
        return Evidence(suspect="model", standing="not checked", reason="not all that was asked could be judged")
    if open_suspects := " and the ".join(item.suspect for item in earlier if item.standing != "cleared"):
        return Evidence(suspect="model", standing="not checked", reason=f"the {open_suspects} must be ruled out first")
    return Evidence(suspect="model", standing="at fault", reason="it got the right clauses, routed the right way")
