"""A page that plays several takes of one cut side by side."""

import os
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

from h3run.record.run_files import RunFiles
from h3run.reports.pages import slots_for_page, write_page
from h3run.schedule.grid import FPS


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
        prompt=first.result.passes[0].prompt,
        notice=first.build.model_notice,
        slots={"take": slots_for_page(first.whole_plan())},
        frames=first.plan.num_frames,
        cut_seconds=first.kept_frames / FPS,
        first_played=max(first.kept_frames - FPS, 0),
    )
