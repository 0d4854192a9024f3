"""Takes number themselves: shot-take.mp4, shot-take2.mp4, and so on, whichever of them a take is made from."""

import glob
import re
from itertools import count
from pathlib import Path

from h3run.outputs.naming import video_paths
from h3run.outputs.workspace import Workspace
from h3run.record.differences import run_differences
from h3run.record.record import Record
from h3run.record.run_files import RunFiles, record_in

_TAKE = re.compile(r"(.+)-take([0-9]{0,9})(?:-seed[0-9]+)?")


def take_name(parent: Path, out: str | Path | None, asked: Record, has_seeds: bool, overwrite: bool) -> Path:
    """The first that is free, or that this very take has already. With seeds, each adds its own to it."""
    match = _TAKE.fullmatch(parent.stem)
    stem, first = (match[1], int(match[2] or 1) + 1) if match else (parent.stem, 1)
    for number in count(first):
        [name] = video_paths([f"{stem}-take{number if number > 1 else ''}"], [], parent.parent if out is None else out)
        if out is not None and name == Path(out).expanduser():
            break
        videos = name.parent.glob(f"{glob.escape(name.stem)}{'-seed[0-9]*' if has_seeds else ''}.mp4")
        records = [record_in(RunFiles(video).record) for video in videos if not video.stem.endswith(".overlay")]
        may_differ = {"seed"} if has_seeds else set()
        if not (Workspace(RunFiles(name)).is_claimed and not has_seeds) and all(
            record and _may_replace(record, asked, may_differ, overwrite) for record in records
        ):
            break
    return name


def _may_replace(record: Record, asked: Record, may_differ: set[str], overwrite: bool) -> bool:
    """`overwrite` replaces a take of the same video, and never one of another's."""
    differing = set(run_differences(record, asked))
    return differing <= may_differ or (overwrite and "parent" not in differing)
