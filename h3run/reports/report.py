"""Reports: of an experiment, and of videos that were only judged."""

import base64
import io
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import numpy as np

from h3run.experiment.design import Design
from h3run.experiment.results import SPEEDS, Results, RunResult, Summary
from h3run.record.run_files import record_in
from h3run.reports.figures import write_figures
from h3run.reports.pages import slots_for_page, write_page
from h3run.runner.shot import Shot
from h3run.schedule.plan import Plan
from h3run.verdicts.evaluate import Evaluation

_MOST_EMBEDDED_BYTES = 50 * 10**6  # past this the page links to the videos
_LEAST_MOTION_SCALE = 0.05


class Judged(NamedTuple):
    video: Path
    evaluation: Evaluation
    plan: Plan


def write_report(path: Path, results: Results, design: Design) -> None:
    """The page, and beside it the folder `figures`."""
    arms = [arm.arm.name for arm in results.arms]
    plans = {arm: design.judged_by(arm, design.scenes[0]).plan for arm in arms}
    scenes = {scene: design.shots[arms[0], scene] for scene in design.scenes}
    runs = [run for arm in results.arms for run in arm.runs]
    write_page(
        path,
        "report.html",
        title=results.definition.title,
        results=results,
        speeds=SPEEDS,
        scenes=[{"name": name, "prompt": shot.prompt, "image": _thumbnail(shot)} for name, shot in scenes.items()],
        **_for_cards(path.parent, runs, plans),
    )
    write_figures(path.parent / "figures", results, plans)


def write_verdicts(path: Path, videos: Sequence[Judged]) -> None:
    names = _distinct_names([it.video for it in videos])
    runs = [
        RunResult(
            seed=0,
            outcome=it.evaluation.verdict,
            video=os.path.relpath(it.video.resolve(), path.parent.resolve()),
            record="",
            evaluation=it.evaluation,
        )
        for it in videos
    ]
    write_page(
        path,
        "verdicts.html",
        title="Did the videos follow their timelines?",
        videos=[
            {"name": name, "run": run, "stretches": [Summary.of([one]) for one in it.evaluation.stretches]}
            for it, name, run in zip(videos, names, runs, strict=True)
        ],
        criteria=videos[0].evaluation.criteria,
        **_for_cards(path.parent, runs, {str(index): it.plan for index, it in enumerate(videos)}),
    )


def _distinct_names(videos: Sequence[Path]) -> list[str]:
    """With as few of their folders as tell them all apart."""
    paths = [video.absolute() for video in videos]
    depth = 1
    while len({path.parts[-depth:] for path in paths}) < len(set(paths)):
        depth += 1
    return [Path(*path.parts[-depth:]).as_posix() for path in paths]


def _for_cards(folder: Path, runs: Sequence[RunResult], plans: Mapping[str, Plan]) -> dict[str, Any]:
    embedded = sum((folder / run.video).stat().st_size for run in runs if run.video) <= _MOST_EMBEDDED_BYTES
    evaluations = [run.evaluation for run in runs if run.evaluation]
    speeds = [abs(speed) for evaluation in evaluations for slot in evaluation.slot_motion for speed in slot]

    def video_url(name: str) -> str:
        return _data_url("video/mp4", (folder / name).read_bytes()) if embedded else quote(os.fsencode(name))

    return {
        "slots": {name: slots_for_page(plan) for name, plan in plans.items()},
        "frames": max((evaluation.frames for evaluation in evaluations), default=1),
        "embedded": embedded,
        "video_url": video_url,
        "record_text": lambda name: _record_text(folder / name),
        "motion_scale": max(_LEAST_MOTION_SCALE, float(np.percentile(speeds or [0], 98))),
        "error_scale": max([1.0, *(error for run in runs if run.difference for error in run.difference.slot_error)]),
    }


def _record_text(path: Path) -> str:
    record = record_in(path)
    return record.without_paths().model_dump_json(indent=1) if record else ""


def _thumbnail(shot: Shot) -> str:
    shot.first_frame.save(picture := io.BytesIO(), "JPEG", quality=90)
    return _data_url("image/jpeg", picture.getvalue())


def _data_url(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"
