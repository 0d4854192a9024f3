"""An episode: a shot that is made step by step. Each step is a cue and the actions that follow it."""

import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from threading import Event
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from h3run import limits
from h3run.documents import validate
from h3run.errors import InputError
from h3run.files import scratch_folder
from h3run.outputs.destination import Run, Saving
from h3run.progress import Progress
from h3run.runner.chain import last_shown
from h3run.runner.failures import explaining_failures
from h3run.runner.shot import Shot, new_shot, warned
from h3run.runner.store import StoredPass
from h3run.runner.video import Video, rendered, save
from h3run.schedule import grid
from h3run.schedule.editing import cue_at, segments_from
from h3run.schedule.plan import PlannedPass
from h3run.schedule.timeline import Actions, Cue, Segment, Timeline

if TYPE_CHECKING:
    from h3run.runner.runner import Runner

_SETTINGS = ("first_frame", "prompt", "seed", "steps", "cfg_scale", "width", "height", "pass_frames", "wording")


@dataclass(frozen=True)
class _Step:
    cue: Cue
    segments: list[Segment]
    scene: str | None  # the last prompt that was given, in this step or before
    passes: Sequence[StoredPass] = ()
    last_pass: PlannedPass | None = None


class Episode:
    """Its passes wait in a scratch folder, which goes when the episode does. One thread at a time may use it."""

    def __init__(self, runner: "Runner", fields: dict[str, Any], strict: bool, attempts: int, reuse: bool) -> None:
        if stray := [name for name in fields if name not in _SETTINGS]:
            raise InputError(f"`start` takes {', '.join(_SETTINGS)}, and not {stray[0]}")
        shot = new_shot({"preset": "still"}, runner.card.defaults, **fields).with_attempts(attempts)
        settings = {name: value for name, value in shot.timeline if name in _SETTINGS and value is not None}
        self._settings: dict[str, Any] = settings | {"first_frame": shot.first_frame}
        self._runner, self._strict, self._attempts, self._reuse = runner, strict, attempts, reuse
        self._steps: list[_Step] = []
        cleanup = ExitStack()
        self._folder = cleanup.enter_context(scratch_folder())
        weakref.finalize(self, cleanup.close)

    @property
    def num_frames(self) -> int:
        last_pass = self._steps[-1].last_pass if self._steps else None
        return last_pass.frames[1] if last_pass else 0

    @property
    def first_frame(self) -> Image.Image:
        """As the model sees it."""
        return self._settings["first_frame"].copy()

    @property
    def timeline(self) -> Timeline:
        """Of all the steps. `generate` makes the same latents from it."""
        if not self._steps:
            raise InputError("the episode has no step yet")
        return self._timeline_of(self._steps, first_frame=self.first_frame)

    def step(
        self,
        keys: Any,
        seconds: float | None = None,
        *,
        prompt: str | None = None,
        event: str | None = None,
        progress: Progress | None = None,
        cancel: Event | None = None,
    ) -> Video:
        """Hold a key state for `seconds` (default: 1), or play an array of each frame's keys. Gives the new frames.

        `prompt` holds from this step on, and `event` for its first pass. A step that fails changes nothing.
        """
        frames, earlier = self.num_frames, self._steps[-1] if self._steps else None
        scene = earlier.scene if earlier else self._settings["prompt"]
        cue = validate(Cue, {"at": cue_at(frames).at, "prompt": prompt, "event": event})
        step = _Step(cue, segments_from(_actions(keys, seconds), frames), prompt or scene)
        if len(self._steps) == limits.CUES or sum(len(it.segments) for it in (*self._steps, step)) > limits.SEGMENTS:
            most = f"{limits.CUES:,} steps and {limits.SEGMENTS:,} key states"
            raise InputError(f"an episode is limited to {most}. Save this one, and start another")
        # Alone, a step is planned as it is among the others, and in a time that does not grow with them.
        image = last_shown(earlier.passes[-1], earlier.last_pass) if earlier and earlier.last_pass else self.first_frame
        timeline = self._timeline_of([step], prompt=scene, first_frame=image)
        shot = warned(Shot(timeline, stepped_frames=frames, attempts=self._attempts).check(self._strict))
        with explaining_failures(cancel):
            passes, video = rendered(shot, self._runner.chain(self._folder, self._reuse, progress, cancel))
        self._steps.append(replace(step, passes=passes, last_pass=shot.plan.chain[-1]))
        return video

    def undo(self) -> None:
        """Take back the last step."""
        if not self._steps:
            raise InputError("the episode has no step to undo")
        for stored in self._steps.pop().passes:
            if isinstance(stored.content, Path):
                stored.content.unlink(missing_ok=True)

    def save(
        self, path: str | Path, *, overwrite: bool = False, save_latents: bool = False, embed_record: bool = False
    ) -> Run:
        """The same files as `generate` writes. The episode can go on afterwards."""
        shot = Shot(self.timeline, attempts=self._attempts)
        passes = [stored for step in self._steps for stored in step.passes]
        return save(shot, passes, self._runner.asked(shot), path, Saving(overwrite, save_latents, embed_record))

    def _timeline_of(self, steps: Sequence[_Step], **fields: Any) -> Timeline:
        segments, cues = [it for step in steps for it in step.segments], [step.cue for step in steps]
        return validate(Timeline, self._settings | fields | {"unit": "seconds", "segments": segments, "cues": cues})


def _actions(keys: Any, seconds: float | None) -> Actions:
    if seconds is not None and not 0 < seconds <= limits.VIDEO_SECONDS:
        raise InputError(f"`seconds` must be above 0 and at most {limits.VIDEO_SECONDS}, not {seconds}")
    if np.ndim(keys) < 2:
        frames = max(1, grid.frame_from(1 if seconds is None else seconds))
        return validate(Actions, {"unit": "frames", "segments": [{"start": 0, "end": frames, "keys": keys}]})
    if seconds is not None and grid.frame_from(seconds) != len(keys):
        raise InputError(f"the array has {len(keys)} frames, which is not {seconds:g} s. Leave `seconds` out")
    return validate(Actions, {"frames": keys})
