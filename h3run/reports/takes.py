"""A page that plays several takes of one cut side by side."""

import os
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

from h3run.outputs.naming import take_paths
from h3run.record.run_files import RunFiles
from h3run.reports.pages import slots_for_page, write_page
from h3run.schedule.grid import FPS


def takes_page_of(parent: Path, out: Path | None) -> Path:
    return take_paths(parent, [], out)[0].with_suffix(".takes.html")


def write_takes_page(path: Path, parent: Path, videos: Sequence[Path]) -> None:
    """The videos lie beside the page, and differ only in their seed."""
    records = [RunFiles(video).read_record() for video in videos]
    first = records[0]
    takes = [
        {"seed": record.seed, "name": video.name, "url": quote(os.fsencode(video.name))}
        for video, record in zip(videos, records, strict=True)
    ]
    write_page(
        path,
        "takes.html",
        title=f"Takes of {parent.name}",
        takes=takes,
        prompt=first.request.timeline["prompt"],
        notice=first.build.model_notice,
        slots={"take": slots_for_page(first.whole_plan())},
        frames=first.plan.num_frames,
        cut_seconds=first.kept_frames / FPS,
        first_played=max(first.kept_frames - FPS, 0),
    )
