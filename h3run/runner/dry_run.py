"""Check every run of a batch, and count the passes that are still to make. Nothing is made."""

from collections.abc import Callable, Collection, Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from h3run.caches import PASSES
from h3run.errors import H3RunError
from h3run.files import json_sha256
from h3run.outputs.destination import Run, Saving
from h3run.progress import Progress
from h3run.runner.shot import Shot
from h3run.runner.timelines import refuse_mistakes
from h3run.schedule.images import pixels_sha256

if TYPE_CHECKING:
    from h3run.runner.runner import Runner

_SOUND_BYTES_PER_FRAME = 16_000  # in a stored pass and again in the video. It is most of a very small video


@dataclass(frozen=True)
class Needs:
    passes: int  # with one attempt at each
    disk_bytes: int  # a generous guess at the videos and their passes, with every attempt


def needs_of(
    runs: Sequence[tuple[Shot, int | None, Path]],
    runner: "Runner | None",
    saving: Saving,
    inputs: Collection[Path],
    before_each: Callable[[Shot], None],
    progress: Progress,
) -> Needs:
    """Each run is a shot, any other seed for it, and its video. Every mistake is reported.

    With no `runner`, nothing is known to be finished or cached.
    """
    opened = lru_cache(1)(copy)  # a copy gets the plan and the image, and is dropped with them
    are_shared, counted = saving.reuse and PASSES.limit_bytes > 0, set[str]()
    passes, disk_bytes, mistakes = 0, 0, []
    for done, (asked, seed, video) in enumerate(runs):
        progress("check", done, len(runs))
        try:
            before_each(opened(asked))
            shot = opened(asked).with_seed(seed)
            missing = _missing(runner, shot, video, saving, inputs) if runner else set(_pass_names(shot))
        except (H3RunError, OSError) as error:
            mistakes.append(str(error))
            continue
        if missing is not None:
            passes += len(missing - counted if are_shared else missing)
            counted |= missing
            disk_bytes += shot.disk_bytes + shot.plan.num_frames * _SOUND_BYTES_PER_FRAME * shot.attempts
    progress("check", len(runs), len(runs))
    refuse_mistakes(list(dict.fromkeys(mistakes)))
    return Needs(passes, disk_bytes)


def _missing(runner: "Runner", shot: Shot, video: Path, saving: Saving, inputs: Collection[Path]) -> set[str] | None:
    """None, if the video is finished."""
    if isinstance(runner.destination(shot, video, saving, inputs), Run):
        return None
    return runner.unmade_passes(shot, video, saving)


def _pass_names(shot: Shot) -> Iterator[str]:
    """As `Chain.missing` gives for an empty store, equal for passes that runs share, but with no need of a model."""
    plan, images = shot.plan, {name: pixels_sha256(image) for name, image in shot.images.items()}
    name = json_sha256([images["first_frame"], shot.size, shot.timeline.steps, shot.timeline.cfg_scale])
    for index, planned in enumerate(plan.chain):
        last_frame = images.get("last_frame") if index == plan.passes - 1 else None
        name = json_sha256(
            [name, planned.prompt, plan.clauses_of(index), planned.pass_frames, planned.seed, last_frame]
        )
        yield name
