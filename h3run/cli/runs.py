"""Run a batch, and say how it went."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from h3run.cli.output import in_flags, say, show, show_json
from h3run.cli.stopping import STOPPING
from h3run.errors import H3RunError

if TYPE_CHECKING:
    from h3run.outputs.destination import Run, Saving
    from h3run.runner.batch import Job
    from h3run.runner.shot import Shot


def run_all(
    jobs: Sequence["Job"],
    saving: "Saving",
    inputs: Collection[Path] = (),
    before_each: Callable[["Shot"], None] = lambda shot: None,
) -> list["Run"]:
    from h3run.runner.batch import run_batch

    if len(jobs) == 1 and (cards := jobs[0].runner.model.hardware.idle_cards):
        say(f"This uses one of {cards + 1} cards. --gpus {cards + 1} would split the run over them all.")
    return run_batch(jobs, saving, inputs, before_each, lambda run: _finish(run, saving.overlay), STOPPING)


def show_runs(runs: Sequence["Run"], as_json: bool) -> None:
    if as_json:
        show_json(list(map(run_as_json, runs)))
    elif made := [str(run.video) for run in runs if run.is_finished]:
        show(*made)


def run_as_json(run: "Run") -> dict[str, object]:
    video = run.video if run.is_finished else None
    return {"status": run.status, "video": video, "record": run.record, "error": run.error}


def summarize(runs: Sequence["Run"], is_shared: bool = False) -> None:
    """Exits 1 unless every video is there. A share of a batch `is_shared`, and may be one run or none."""
    counts = Counter(run.status for run in runs)
    if is_shared or len(runs) > 1:
        finished = f"{counts['ok']} made, {counts['skipped']} already finished"
        say(f"{len(runs)} {'run' if len(runs) == 1 else 'runs'}: {finished}, {counts['failed']} failed")
        for run in runs:
            if run.error:
                say(f"  failed: {run.video}" + (f", see {run.record}" if run.record.exists() else f": {run.error}"))
    if not all(run.is_finished for run in runs):
        raise typer.Exit(1)


def _finish(run: "Run", overlay: bool) -> "Run":
    """Draw the overlay if it is asked for, and say how the run went."""
    if run.error:
        run = replace(run, error=in_flags(run.error))
    elif overlay and run.is_finished:
        from h3run.reports.overlay import ensure_overlay

        try:
            say(f"overlay: {ensure_overlay(run.video)}")
        except (H3RunError, OSError) as error:
            run = replace(run, status="failed", error=f"the video is finished, but not its overlay: {error}")
    words = {
        "ok": f"made, with {run.reused_passes} of its passes reused" if run.reused_passes else "made",
        "skipped": "already finished, for this same request",
        "busy": "busy: another run is making it right now",
        "failed": f"failed: {run.error}",
    }
    say(f"{run.video}: {words[run.status]}")
    return run
