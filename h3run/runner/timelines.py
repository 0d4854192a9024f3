"""What a batch is to make, from timelines and manifests. Imports no torch.

A clip holds only its timeline until its turn comes, so a batch of thousands starts at once.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from h3run.documents import errors_in
from h3run.errors import InputError
from h3run.outputs.manifest import numbered_lines, parse_line
from h3run.outputs.naming import timeline_names
from h3run.runner.job import Job, prepare, require_complete
from h3run.schedule.first_frame import check_first_frame
from h3run.schedule.planner import plan
from h3run.schedule.reading import beside, is_manifest, load_timeline
from h3run.schedule.timeline import Defaults, Timeline

CHECKED_IN_FULL = 32
"""So many timelines are planned, and their images decoded, before the first run. The rest wait for their turn."""

_MOST_MISTAKES_SHOWN = 1000


@dataclass(frozen=True, slots=True)
class Clip:
    timeline: Timeline
    name: str
    place: str | None  # where it is written
    meta: Any = None

    def job(self, defaults: Defaults) -> Job:
        with errors_in(self.place) if self.place else nullcontext():
            return replace(prepare(self.timeline, defaults), meta=self.meta)


def read_clips(
    sources: Sequence[Path | None], defaults: Defaults, strict: bool, overrides: Mapping[str, Any]
) -> list[Clip]:
    """None is a timeline that the overrides give whole. Every mistake is reported, not just the first."""
    check_image: Callable[..., None] = cache(check_first_frame)
    clips: dict[str, Clip] = {}
    mistakes = []
    for place, read in _readers(sources, overrides):
        try:
            clip = read()
            with errors_in(place) if place else nullcontext():
                clip = replace(clip, timeline=clip.timeline.with_defaults(defaults))
                check_image(require_complete(clip.timeline)[1], clip.timeline.size(defaults))
                if strict:
                    plan(clip.timeline, strict=True)
                if (earlier := clips.setdefault(clip.name.casefold(), clip)) is not clip:
                    raise InputError(f"its video, {clip.name}, is that of {earlier.place} too. Give each its own id")
        except InputError as error:
            mistakes.append(str(error))
    if len(mistakes) > 1:
        unshown = len(mistakes) - _MOST_MISTAKES_SHOWN
        more = [f"and {unshown:,} more"] if unshown > 0 else []
        mistakes = [f"{len(mistakes):,} timelines cannot be run:", *mistakes[:_MOST_MISTAKES_SHOWN], *more]
    if mistakes:
        raise InputError("\n".join(mistakes))
    return list(clips.values())


def _readers(
    sources: Sequence[Path | None], overrides: Mapping[str, Any]
) -> Iterator[tuple[str | None, Callable[[], Clip]]]:
    names = iter(timeline_names([source for source in sources if not (source and is_manifest(source))]))
    for source in sources:
        if source and is_manifest(source):
            for number, line in numbered_lines(source):
                place = f"{source}, line {number}"
                yield place, partial(_read_line, line, place, source.parent, overrides)
        else:
            yield str(source) if source else None, partial(_read_file, source, next(names), overrides)


def _read_file(path: Path | None, name: str, overrides: Mapping[str, Any]) -> Clip:
    return Clip(load_timeline(path or {"preset": "forward"}, **overrides), name, str(path) if path else None)


def _read_line(line: str, place: str, folder: Path, overrides: Mapping[str, Any]) -> Clip:
    with errors_in(place):
        name, meta, fields = parse_line(line)
        timeline = load_timeline(fields, **overrides)
    return Clip(timeline if overrides.get("first_frame") else beside(timeline, folder), name, place, meta)
