"""A folder of videos as a dataset, in Hugging Face's VideoFolder convention."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from h3run.errors import InputError
from h3run.files import whole_file
from h3run.progress import Progress, silent
from h3run.record.verify import own_record

METADATA = "metadata.jsonl"
_COLUMNS = ("file_name", "prompt", "seed", "meta", "actions")


@dataclass(frozen=True)
class Index:
    path: Path
    videos: int
    left_out: list[str]


def index(folder: str | Path, overwrite: bool = False, progress: Progress = silent) -> Index:
    """A line for each finished video in the folder, or below it, that is still the one in its record."""
    folder = Path(folder).expanduser()
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder")
    path, videos, left_out = folder / METADATA, sorted(_videos(folder)), []
    if path.exists() and not overwrite and not _is_an_index(path):
        raise InputError(f"{path} has lines that h3run did not write. Move it, or replace it with `overwrite`")
    with whole_file(path) as scratch, scratch.open("w", encoding="utf-8", newline="\n") as lines:
        for done, video in enumerate(videos):
            progress("index", done, len(videos))
            try:
                lines.write(json.dumps(_line(video, folder)) + "\n")
            except InputError as error:
                left_out.append(str(error))
        if len(left_out) == len(videos):
            raise InputError("\n  ".join([f"{folder} has no finished video with its record", *left_out[:5]]))
    progress("index", len(videos), len(videos))
    return Index(path, len(videos) - len(left_out), left_out)


def _videos(folder: Path) -> Iterator[Path]:
    for path in folder.rglob("*.[mM][pP]4"):
        is_hidden = any(part.startswith(".") for part in path.relative_to(folder).parts[:-1])
        if not is_hidden and not path.stem.endswith(".overlay") and path.is_file():
            yield path


def _line(video: Path, folder: Path) -> dict[str, Any]:
    record, _ = own_record(video)
    if record is None:
        raise InputError(f"{video} has no record that matches it")
    name, request = video.relative_to(folder).as_posix(), record.request
    values = name, request.timeline["prompt"], record.seed, request.meta, record.whole_plan().frame_keys()
    return dict(zip(_COLUMNS, values, strict=True))


def _is_an_index(path: Path) -> bool:
    with suppress(OSError, ValueError, TypeError), path.open("rb") as lines:
        return all(tuple(json.loads(line)) == _COLUMNS for line in lines)
    return False
