"""h3run evaluate"""

from pathlib import Path
from typing import Annotated

import typer

from h3run.cli import options
from h3run.cli.output import say, show, show_json, table
from h3run.schedule.grid import FPS


def evaluate(
    video: Annotated[Path, typer.Argument(help="A video that h3run made, or with --timeline, any video.")],
    timeline: Annotated[Path | None, typer.Option(help="What the video should show.", metavar="FILE")] = None,
    as_json: options.Json = False,
) -> None:
    """Judge by optical flow whether a video followed its timeline. Exits 0 whatever the verdict."""
    from h3run.experiment.evaluate import evaluate as judge

    result = judge(video, timeline)
    say(*filter(None, [result.model_notice]))
    if as_json:
        show_json(result.model_dump(mode="json"))
        return
    rows = [
        (
            "{:.2f}–{:.2f}".format(*(frame / FPS for frame in stretch.frames)),
            finding.action,
            finding.verdict,
            finding.reason + (f" (proxy: {finding.proxy})" if finding.proxy else ""),
        )
        for stretch in result.stretches
        for finding in stretch.findings
    ]
    show(
        *table([("seconds", "action", "verdict", "why (speeds in picture widths a second)"), *rows]),
        "",
        *table((item.suspect, item.standing, item.reason) for item in result.evidence),
        "",
        f"verdict: {result.verdict}" + (f"; the {result.blame} is at fault" if result.blame else ""),
    )
