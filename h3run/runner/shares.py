"""Which runs of a batch each shard, or each group of processes, makes. Imports no torch."""

import heapq
from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import lru_cache
from pathlib import Path

from h3run.runner.shot import Shot
from h3run.schedule import grid
from h3run.schedule.keys import PRESETS, parse_keys
from h3run.schedule.presses import presses_of
from h3run.schedule.sections import Section, sections_of


def share_of(runs: Sequence[tuple[Shot, int | None]], share: int, shares: int) -> list[int]:
    """The places in `runs`, each a shot and any other seed for it, of those that one share makes.

    Shares get about equal work. Runs that start alike have passes in common, so they stay together where they fit.
    Only the timelines decide: no file is read, so every machine finds the same shares.
    """
    if shares == 1:
        return list(range(len(runs)))
    measured = lru_cache(1)(_measured)  # a shot's seeds are neighbours
    alike, work = defaultdict[Hashable, list[int]](list), []
    for place, (shot, seed) in enumerate(runs):
        start, own_seed, own_work = measured(shot)
        alike[start, own_seed if seed is None else seed].append(place)
        work.append(own_work)

    total, own, alone = sum(work), list[int](), list[int]()
    loads = [(0, number) for number in range(min(shares, len(runs)))]  # a heap

    def work_of(places: list[int]) -> int:
        return sum(work[place] for place in places)

    def give_to_the_least_loaded(places: list[int]) -> None:
        load, number = loads[0]
        heapq.heapreplace(loads, (load + work_of(places), number))
        own.extend(places if number == share else ())

    for places in sorted(alike.values(), key=work_of, reverse=True):
        before_its_last = loads[0][0] + work_of(places) - min(work[place] for place in places)
        if len(places) > 1 and before_its_last * shares < total:
            give_to_the_least_loaded(places)
        else:
            alone += places
    for place in sorted(alone, key=lambda place: (-work[place], place)):
        give_to_the_least_loaded([place])
    return sorted(own)


def _measured(shot: Shot) -> tuple[Hashable, int, int]:
    """What decides its first pass but for the seed, that seed, and its work. Planning it would take far longer."""
    timeline, sections = shot.timeline, sections_of(shot.timeline, shot.kept_frames)
    first, image, (width, height) = sections[0], timeline.first_frame, shot.size
    # A file goes by its name alone, since its folder may be spelled in another way on another machine.
    picture = image.name if isinstance(image, Path) else image if isinstance(image, bytes) else None
    settings = width, height, timeline.steps, timeline.cfg_scale, timeline.wording, first.length.pass_frames
    frames = sum(section.length.passes * section.length.pass_frames for section in sections)
    work = frames * width * height * (timeline.steps or 1) * (1 if timeline.cfg_scale == 1 else 2)
    return (picture, first.prompt_of(0), settings, _first_keys(first)), first.seed, work


def _first_keys(section: Section) -> Hashable:
    actions, end = section.actions, min(section.length.pass_frames, section.length.video_frames) / grid.FPS
    if actions.clauses is not None:
        return tuple(actions.clauses)
    if actions.preset:
        return ((0, end, parse_keys(PRESETS[actions.preset])),)
    presses = sorted((press for press in presses_of(actions) if press.start < end), key=lambda press: press.start)
    return tuple((press.start, min(press.end, end), press.keys) for press in presses)
