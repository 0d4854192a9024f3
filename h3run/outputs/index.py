"""A folder of videos as a dataset, in Hugging Face's VideoFolder convention."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from h3run.errors import InputError
from h3run.files import scratch_folder, write_whole
from h3run.outputs.judging import Case, Judgement, Verdict, judge_all
from h3run.outputs.manifest import is_of_another_line, line_names
from h3run.progress import Progress, silent
from h3run.record.record import Record
from h3run.record.verify import own_record

if TYPE_CHECKING:
    from h3run.verdicts.criteria import Criteria

METADATA = "metadata.jsonl"
_COLUMNS = ("file_name", "prompt", "prompts", "seed", "meta", "actions")
_LONGEST_LINE_BYTES = 999_000  # one of a million makes pyarrow refuse the whole file
_NOT_IN_A_FILE_NAME = re.compile(r"\\|::|[\ud800-\udfff]")  # a separator, a chain of addresses, bytes that are no text


@dataclass(frozen=True)
class Index:
    path: Path
    videos: int
    left_out: list[str]
    unchecked: int
    """Videos of lines with no id, if no manifest was given to tell whether their lines were edited since."""
    verdicts: dict[str, int]
    """How many videos got each verdict, those that `only` leaves out included. Empty if none was asked for."""
    newly_judged: int
    """Videos whose verdicts were not in the cache."""


def index(
    folder: str | Path,
    overwrite: bool = False,
    progress: Progress = silent,
    manifests: Iterable[str | Path] = (),
    *,
    judge: bool = False,
    only: str | None = None,
    criteria: "Criteria | None" = None,
) -> Index:
    """A line for each finished video in the folder, or below it, that is still the one in its record.

    Given `manifests`, the video of a line with no id is left out unless one of them still has that line.
    `judge` adds each video's `verdict` and `judged`, as `evaluate` gives them under `criteria`. `only` keeps the videos
    with that verdict. Either implies `judge`.
    """
    if only not in (None, *get_args(Verdict)):
        raise InputError(f"`only` takes one of {', '.join(get_args(Verdict))}, not {only!r:.60}")
    judge = judge or only is not None or criteria is not None
    folder = Path(folder).expanduser()
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder")
    path, videos = folder / METADATA, sorted(_videos(folder))
    if path.exists() and not overwrite and not _is_an_index(path):
        raise InputError(f"{path} has lines that h3run did not write. Move it, or replace it with `overwrite`")
    names = {name for manifest in manifests for name in line_names(Path(manifest).expanduser())}
    rows, cases, left_out, unlisted = {}, {}, [], set()
    for done, video in enumerate(videos):
        progress("index", done, len(videos))
        try:
            if (is_unlisted := is_of_another_line(video, names)) and names:
                raise InputError(f"{video} is from a line that was edited or removed, or is in another manifest")
            record, _ = own_record(video)
            if record is None:
                raise InputError(f"{video} has no record that matches it")
            row = _row(video, record, folder)
            if judge:
                cases[video] = Case.of(video, record)
            rows[video] = row
            if is_unlisted:
                unlisted.add(video)
        except (InputError, OSError) as error:
            left_out.append(str(error))
    if rows:
        progress("index", len(videos), len(videos))

    newly_judged = 0
    if cases:
        with scratch_folder(folder):  # a folder that cannot be written to is refused before the long work
            pass
        limits = criteria.model_dump(exclude_defaults=True) if criteria else {}
        judgements, newly_judged = judge_all({case: video for video, case in cases.items()}, limits, progress)
        for video, case in cases.items():
            if isinstance(judgement := judgements[case], Judgement):
                rows[video] |= judgement.model_dump()
            else:
                left_out.append(f"{video} cannot be judged: {judgement}")
                del rows[video]
    if not rows:
        raise InputError("\n  ".join([f"{folder} has no finished video with its record", *left_out[:5]]))
    counts = Counter(row.get("verdict") for row in rows.values())
    verdicts = {verdict: counts[verdict] for verdict in get_args(Verdict) if judge}
    if only and not (rows := {video: row for video, row in rows.items() if row["verdict"] == only}):
        raise InputError(f"no video has the verdict {only} ({in_words(verdicts)}), so {path} was not written")
    write_whole(path, "".join(_as_line(row) for row in _with_one_type_a_column(list(rows.values()))))
    return Index(path, len(rows), left_out, len(unlisted & rows.keys()), verdicts, newly_judged)


def in_words(verdicts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {verdict}" for verdict, count in verdicts.items())


def _videos(folder: Path) -> Iterator[Path]:
    for path in folder.rglob("*.[mM][pP]4"):
        is_hidden = any(part.startswith(".") for part in path.relative_to(folder).parts[:-1])
        if not is_hidden and not path.stem.endswith(".overlay") and path.is_file():
            yield path


def _row(video: Path, record: Record, folder: Path) -> dict[str, Any]:
    name, request = video.relative_to(folder).as_posix(), record.request
    if _NOT_IN_A_FILE_NAME.search(name):
        raise InputError(f"{name!r} has a name that the datasets library cannot open. Rename it, with its side files")
    # As text, since Arrow refuses mixed types, fills in missing keys, and turns text that looks like a date into one.
    meta = json.dumps(request.meta, ensure_ascii=False)
    prompts = [{"frames": frames, "prompt": prompt} for frames, prompt in record.prompts]
    values = name, prompts[0]["prompt"], prompts, record.seed, meta, record.whole_plan().frame_keys()
    row = dict(zip(_COLUMNS, values, strict=True))
    if (size := len(_as_line(row))) > _LONGEST_LINE_BYTES:
        raise InputError(f"{video} has {size:,} bytes of prompts, meta and actions, and an index's line holds 1 MB")
    return row


def _as_line(row: dict[str, Any]) -> str:
    return json.dumps(row, separators=(",", ":")) + "\n"


def _with_one_type_a_column(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """`datasets` takes the types from the first lines, and reads a number beyond int64 as a float."""
    if any(row["seed"] >= 2**63 for row in rows):
        rows = [row | {"seed": str(row["seed"])} for row in rows]
    return sorted(rows, key=lambda row: all(keys is None for keys in row["actions"]))


def _is_an_index(path: Path) -> bool:
    ours = ({*_COLUMNS}, {*_COLUMNS, *Judgement.model_fields})
    with suppress(OSError, ValueError, TypeError), path.open("rb") as lines:
        return all({*json.loads(line), "prompts"} in ours for line in lines)  # that column came later
    return False
