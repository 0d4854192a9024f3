"""Did a video follow its timeline, and if not, whose fault is it?"""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from h3run.errors import InputError
from h3run.experiment.flow import measure_flow
from h3run.experiment.judge import Criteria, Stretch, Verdict, flow_by_slot, judge, overall
from h3run.loader.pin import load_pin
from h3run.record.record import Record
from h3run.record.verify import own_record
from h3run.schedule import grid
from h3run.schedule.explain import describe_lost_input
from h3run.schedule.plan import Plan
from h3run.schedule.planner import plan
from h3run.schedule.reading import TimelineSource

Suspect = Literal["input", "mechanism", "model"]
Standing = Literal["cleared", "at fault", "not checked"]

_LENGTH_SLACK_FRAMES = 2


class Evidence(BaseModel, frozen=True):
    suspect: Suspect
    standing: Standing
    reason: str


class Evaluation(BaseModel, frozen=True):
    verdict: Verdict
    blame: Suspect | None
    """The first suspect that is at fault."""
    evidence: list[Evidence]
    stretches: list[Stretch]
    slot_flow: list[tuple[float, float, float]]
    criteria: Criteria
    model_notice: str | None


def evaluate(video: str | Path, timeline: TimelineSource | None = None, criteria: Criteria | None = None) -> Evaluation:
    """Against its own record's plan, or with `timeline`, any video against that."""
    video, criteria = Path(video), criteria or Criteria()
    record, match = own_record(video)
    if timeline is not None:
        planned = plan(timeline)
    elif record:
        planned = record.whole_plan()
    else:
        raise InputError(f"{video} has no record that matches it: say what it should show with `timeline`")

    flow = measure_flow(video)
    if abs(flow.video_frames - planned.num_frames) > _LENGTH_SLACK_FRAMES:
        raise InputError(
            f"the video lasts {flow.video_frames / grid.FPS:.2f} s, but the timeline's would last "
            f"{planned.num_frames / grid.FPS:.2f} s. Set its num_frames or duration to match"
        )
    stretches = judge(planned, flow, criteria)
    verdict = overall(stretch.verdict for stretch in stretches)
    evidence = [_input(planned, record, stretches), _mechanism(record if match else None, verdict)]
    evidence.append(_model(verdict, evidence))
    return Evaluation(
        verdict=verdict,
        blame=next((item.suspect for item in evidence if item.standing == "at fault"), None),
        evidence=evidence,
        stretches=stretches,
        slot_flow=flow_by_slot(planned, flow),
        criteria=criteria,
        model_notice=record.build.model_notice if record else None,
    )


def _input(planned: Plan, record: Record | None, stretches: list[Stretch]) -> Evidence:
    def evidence(standing: Standing, reason: str) -> Evidence:
        return Evidence(suspect="input", standing=standing, reason=reason)

    if record and record.clauses and record.clauses != planned.clauses:
        return evidence("at fault", "the video was made from other clauses than this timeline's")
    lossy = [slot for slot in planned.shown_slots() if slot.lost_input]
    if not lossy:
        return evidence("cleared", "no keys were cancelled, merged or dropped")
    failed = [stretch.frames for stretch in stretches if stretch.verdict == "fail"]
    # A loss explains a failure only where it is in or beside the stretch that failed.
    near = [slot for slot in lossy if any(slot.frames[0] <= end and slot.frames[1] >= start for start, end in failed)]
    first = (near or lossy)[0]
    found = f"at {first.frames[0] / grid.FPS:.2f} s {describe_lost_input(first)}"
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
        "no LoRA": record.build.lora_sha256 is None,
    }
    if found := " and ".join(name for name, present in departures.items() if present):
        return evidence("at fault" if verdict == "fail" else "not checked", f"the run had {found}")
    return evidence("cleared", "the probe saw Single-Egress routing on every pass")


def _model(verdict: Verdict, earlier: list[Evidence]) -> Evidence:
    if verdict == "pass":
        return Evidence(suspect="model", standing="cleared", reason="the video follows the clauses")
    if verdict == "undecidable":
        return Evidence(suspect="model", standing="not checked", reason="no stretch could be judged")
    if open_suspects := " and the ".join(item.suspect for item in earlier if item.standing != "cleared"):
        return Evidence(suspect="model", standing="not checked", reason=f"the {open_suspects} must be ruled out first")
    return Evidence(suspect="model", standing="at fault", reason="it got the right clauses, routed the right way")
