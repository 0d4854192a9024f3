"""An experiment's results as CSV: one row for each run and stretch, with the units in the columns' names."""

import csv
import math
from collections.abc import Iterator
from pathlib import Path

from h3run.experiment.results import SPEEDS, ArmResult, Results, RunResult
from h3run.files import whole_file
from h3run.schedule.grid import FPS
from h3run.verdicts.judge import Stretch

_COLUMNS = (
    *("arm", "against", "scene", "seed", "outcome", "judged_share", "lag_frames", "psnr_db"),
    *("stretch", "start_frame", "end_frame", "start_s", "end_s", "keys", "clause", "verdict"),
    *SPEEDS,
    *("is_flat", "horizontal_flow_px", "vertical_flow_px", "expansion_share", "reason", "video"),
)
_FORMULA_STARTS = ("=", "+", "-", "@")

_Row = dict[str, object]


def write_csv(path: Path, results: Results) -> None:
    rows = (row for arm in results.arms for run in arm.runs for row in _rows(arm, run))
    with whole_file(path) as scratch, scratch.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, _COLUMNS)
        writer.writeheader()
        writer.writerows({name: _never_a_formula(cell) for name, cell in row.items()} for row in rows)


def _rows(arm: ArmResult, run: RunResult) -> Iterator[_Row]:
    """A run with no stretch still gets a row, so that it stays in the counts."""
    row: _Row = {"arm": arm.arm.name, "against": arm.against}
    row |= run.model_dump(include={"scene", "seed", "outcome", "video"})
    if run.difference:
        row["psnr_db"] = math.inf if run.difference.psnr is None else run.difference.psnr
    if run.evaluation:
        row |= {"judged_share": round(run.evaluation.judged, 4), "lag_frames": run.evaluation.lag_frames}
    if not run.stretches:
        yield row | {"reason": run.error}
    for index, stretch in enumerate(run.stretches):
        yield row | {"stretch": index} | _cells(stretch)


def _cells(stretch: Stretch) -> _Row:
    (start, end), motion = stretch.frames, stretch.motion
    return {
        "start_frame": start,
        "end_frame": end,
        "start_s": round(start / FPS, 4),
        "end_s": round(end / FPS, 4),
        "keys": stretch.keys,
        "clause": stretch.clause,
        "verdict": stretch.verdict,
        **{name: getattr(motion, speed.field) for name, speed in SPEEDS.items() if motion},
        "is_flat": motion.is_flat if motion else None,
        "horizontal_flow_px": stretch.horizontal_flow,
        "vertical_flow_px": stretch.vertical_flow,
        "expansion_share": stretch.expansion,
        "reason": "; ".join(it.reason for it in stretch.findings if it.verdict == stretch.verdict),
    }


def _never_a_formula(cell: object) -> object:
    """A spreadsheet would run a clause such as `=1+1`. After an apostrophe it is text."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(_FORMULA_STARTS) else cell
