"""The names of a batch's videos."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from h3run.errors import InputError

DEFAULT_NAME = "generated"
_OTHER_VIDEO_SUFFIXES = (".avi", ".gif", ".m4v", ".mkv", ".mov", ".webm")
_LONGEST_NAME_BYTES = 220


def video_paths(timelines: Sequence[Path | None], seeds: Sequence[int], out: str | Path | None) -> list[Path]:
    """One for each timeline and seed, the seeds varying fastest. None is a timeline that has no file."""
    suffixes = [f"-seed{seed}" for seed in seeds] if len(seeds) > 1 else [""]
    if out is None:
        out = f"{DEFAULT_NAME}.mp4" if len(timelines) * len(suffixes) == 1 else "."
    out = Path(out).expanduser()
    if out.suffix.lower() in _OTHER_VIDEO_SUFFIXES and not out.is_dir():
        raise InputError(f"h3run writes MP4, not {out.suffix}: give a name that ends in .mp4, or a folder")
    names = _distinct_names(timelines)
    folder, extension = out, ".mp4"
    if out.suffix.lower() == ".mp4":
        folder, extension = out.parent, out.suffix
        names = [f"{out.stem}-{name}" for name in names] if len(names) > 1 else [out.stem]
    paths = [folder / f"{name}{suffix}{extension}" for name in names for suffix in suffixes]
    for path in paths:
        if len(os.fsencode(path.name)) > _LONGEST_NAME_BYTES or path.stem.lower().endswith(".overlay"):
            raise InputError(f"{path.name} cannot name a video: it is too long, or is another video's overlay")
    return paths


def _distinct_names(timelines: Sequence[Path | None]) -> list[str]:
    """Each file's stem, with as many of its folders before it as tell it from the others."""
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
