"""h3run evaluate"""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from h3run.cli import options
from h3run.cli.output import in_flags, say, show, show_json, table
from h3run.cli.progress import showing_progress
from h3run.errors import InputError
from h3run.progress import silent
from h3run.schedule.grid import FPS
from h3run.schedule.reading import load_timeline

if TYPE_CHECKING:
    from h3run.verdicts.evaluate import Evaluation


def evaluate(
    *,
    videos: Annotated[list[Path], typer.Argument(help="Videos that h3run made, or with their actions, any videos.")],
    timeline: Annotated[Path | None, typer.Option(help="What the videos should show.", metavar="FILE")] = None,
    actions: options.ActionFlags,
    report: Annotated[Path | None, typer.Option(help="Also write a page of them all.", metavar="FILE.html")] = None,
    as_json: options.Json = False,
) -> None:
    """Judge by the camera's motion whether videos followed their timelines. Exits 0 whatever the verdicts."""
    from h3run.outputs.destination import check_page_path
    from h3run.verdicts.criteria import Criteria
    from h3run.verdicts.evaluate import evaluate_with_plan, in_percent

    is_asked = timeline or actions.preset or actions.actions
    if actions.duration is not None and not is_asked:
        raise InputError("--duration goes with --action-preset")
    asked = load_timeline(timeline or {"preset": "still"}, **asdict(actions)) if is_asked else None
    if report:
        check_page_path(report)
    judged, printed = [], []
    with showing_progress() as progress:
        for done, video in enumerate(videos):
            try:
                if len(videos) > 1:
                    progress("videos", done, len(videos))
                result, plan = evaluate_with_plan(video, asked, Criteria(), silent if len(videos) > 1 else progress)
            except InputError as error:
                if len(videos) == 1:
                    raise
                say(f"error: {in_flags(str(error))}")
                printed.append({"video": video, "error": in_flags(str(error))})
            else:
                judged.append((video, result, plan))
                printed.append({"video": video} | result.model_dump(mode="json"))
        if len(videos) > 1:
            progress("videos", len(videos), len(videos))
    say(*filter(None, dict.fromkeys(result.model_notice for _, result, _ in judged)))
    if as_json:
        show_json(printed if len(videos) > 1 else printed[0])
    elif len(videos) == 1:
        show(*_in_full(judged[0][1]))
    else:
        rows = ((video, it.verdict, in_percent(it.judged), _why(it)) for video, it, _ in judged)
        show(*table([("video", "verdict", "judged", "why"), *rows]))
    if report and judged:
        from h3run.reports.report import Judged, write_verdicts

        write_verdicts(report, [Judged(*it) for it in judged])
        say(f"wrote {report}")
    raise typer.Exit(2 if len(judged) < len(videos) else 0)


def _in_full(result: "Evaluation") -> list[str]:
    from h3run.verdicts.evaluate import in_percent

    rows = [
        (
            "{:.2f}–{:.2f}".format(*(frame / FPS for frame in stretch.frames)),
            finding.action,
            finding.verdict,
            finding.reason,
        )
        for stretch in result.stretches
        for finding in stretch.findings
    ]
    has_proxy = any(finding.proxy for stretch in result.stretches for finding in stretch.findings)
    proxy = ["The man's walking is judged by a proxy: the travel of the camera that follows him."]
    return [
        *table([("seconds", "action", "verdict", "why"), *rows]),
        *(proxy if has_proxy else []),
        *result.notes,
        "",
        *table((item.suspect, item.standing, item.reason) for item in result.evidence),
        "",
        f"lag: {result.lag_in_words}",
        f"judged: {in_percent(result.judged)} of the frames",
        f"verdict: {result.verdict}" + (f"; the {result.blame} is at fault" if result.blame else ""),
    ]


def _why(result: "Evaluation") -> str:
    """The first finding that agrees with the verdict."""
    found = (it for stretch in result.stretches for it in stretch.findings if it.verdict == result.verdict)
    return next((f"{finding.action}: {finding.reason}" for finding in found), "; ".join(result.notes))
