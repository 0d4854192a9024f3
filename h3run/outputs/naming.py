"""The names of a batch's videos."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from h3run.errors import InputError

DEFAULT_NAME = "generated"
_OTHER_VIDEO_SUFFIXES = (".avi", ".gif", ".m4v", ".mkv", ".mov", ".webm")
_LONGEST_NAME_BYTES = 216


def video_paths(
    names: Sequence[str], seeds: Sequence[int], out: str | Path | None, is_batch: bool = False
) -> list[Path]:
    """One for each name and seed, the seeds varying fastest. A lone video takes an .mp4 `out` as its name."""
    is_batch = is_batch or len(names) > 1
    if out is None:
        out = "." if is_batch or seeds else f"{DEFAULT_NAME}.mp4"
    out = Path(out).expanduser()
    if out.suffix.lower() in _OTHER_VIDEO_SUFFIXES and not out.is_dir():
        raise InputError(f"h3run writes MP4, not {out.suffix}: give a name that ends in .mp4, or a folder")
    folder, extension = out, ".mp4"
    if out.suffix.lower() == ".mp4":
        folder, extension = out.parent, out.suffix
        names = [f"{out.stem}-{name}" for name in names] if is_batch else [out.stem]
    stems = [f"{name}{suffix}" for name in names for suffix in [f"-seed{seed}" for seed in seeds] or [""]]
    for stem in stems:
        check_name(stem)
    return [folder / f"{stem}{extension}" for stem in stems]


def check_name(stem: str) -> None:
    if len(os.fsencode(stem)) > _LONGEST_NAME_BYTES or stem.lower().endswith(".overlay"):
        raise InputError(f"{stem!r:.300} cannot name a video: it is too long, or is another video's overlay")


def timeline_names(timelines: Sequence[Path | None]) -> list[str]:
    """Each file's stem, with as many of its folders before it as tell it from the others. None has no file."""
    parts = [path.absolute().with_suffix("").parts[1:] if path else (DEFAULT_NAME,) for path in timelines]
    depths = [1] * len(parts)
    while True:
        names = ["-".join(part[-depth:]) for part, depth in zip(parts, depths, strict=True)]
        uses = Counter(name.casefold() for name in names)
        clashing = [index for index, name in enumerate(names) if uses[name.casefold()] > 1]
        if not clashing:
            return names
        if all(depths[index] >= len(parts[index]) for index in clashing):
            first, second = (timelines[index] for index in clashing[:2])
            raise InputError(f"{first} and {second} would make the same video: give each timeline once")
        for index in clashing:
            depths[index] += 1
