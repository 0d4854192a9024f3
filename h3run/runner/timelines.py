"""A batch's shots, from timelines and manifests. Imports no torch."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

from h3run.documents import errors_in
from h3run.errors import InputError
from h3run.outputs.manifest import numbered_lines, parse_line
from h3run.outputs.naming import timeline_names
from h3run.runner.shot import Shot
from h3run.schedule.images import check_image
from h3run.schedule.reading import beside, is_manifest, load_timeline
from h3run.schedule.timeline import Defaults, Timeline

CHECKED_IN_FULL = 32
"""So many timelines are planned, and their images decoded, before the first run. The rest wait for their turn."""

_MOST_MISTAKES_SHOWN = 1000

_Read = tuple[str, Timeline, Any]  # with its video's name, and its meta


def read_shots(
    sources: Sequence[Path | None], defaults: Defaults, strict: bool, overrides: Mapping[str, Any]
) -> dict[str, Shot]:
    """By their videos' names. None is a timeline that the overrides give whole. Every mistake is reported."""
    check_once, shots, mistakes = cache(check_image), {}, []
    places: dict[str, str | None] = {}
    for place, read in _readers(sources, overrides):
        try:
            name, timeline, meta = read()
            shots[name] = Shot(timeline.with_defaults(defaults), place, meta).check(strict, check_once)
            if (earlier := places.setdefault(name.casefold(), place)) is not place:
                raise InputError(f"{place}: its video, {name}, is that of {earlier} too. Give each its own id")
        except InputError as error:
            mistakes.append(str(error))
    refuse_mistakes(mistakes)
    return shots


def refuse_mistakes(mistakes: Sequence[str]) -> None:
    if len(mistakes) > 1:
        unshown = len(mistakes) - _MOST_MISTAKES_SHOWN
        more = [f"and {unshown:,} more"] if unshown > 0 else []
        mistakes = [f"{len(mistakes):,} timelines cannot be run:", *mistakes[:_MOST_MISTAKES_SHOWN], *more]
    if mistakes:
        raise InputError("\n".join(mistakes))


def _readers(
    sources: Sequence[Path | None], overrides: Mapping[str, Any]
) -> Iterator[tuple[str | None, Callable[[], _Read]]]:
    names = iter(timeline_names([source for source in sources if not (source and is_manifest(source))]))
    for source in sources:
        if source and is_manifest(source):
            for number, line in numbered_lines(source):
                place = f"{source}, line {number}"
                yield place, partial(_read_line, line, place, source.parent, overrides)
        else:
            yield str(source) if source else None, partial(_read_file, source, next(names), overrides)


def _read_file(path: Path | None, name: str, overrides: Mapping[str, Any]) -> _Read:
    return name, load_timeline(path or {"preset": "forward"}, **overrides), None


def _read_line(line: str, place: str, folder: Path, overrides: Mapping[str, Any]) -> _Read:
    with errors_in(place):
        name, meta, fields = parse_line(line)
        timeline = load_timeline(fields, **overrides)
    return name, beside(timeline, folder, overrides), meta
