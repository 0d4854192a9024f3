"""A video's passes, each from the last frame of the one before."""

import io
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from PIL import Image

from h3run.files import json_sha256
from h3run.media.frames import own_frame
from h3run.media.video import Frames, SilentWriter
from h3run.model.model import Model
from h3run.progress import Progress, Stage, log
from h3run.runner.attempts import Made, best_attempt, failure_notes
from h3run.runner.distributed import distributed
from h3run.runner.one_pass import OnFrames, decode_again, load_for, make_pass
from h3run.runner.request import PassRequest, request_of
from h3run.runner.shot import Shot
from h3run.runner.stopwatch import Stopwatch
from h3run.runner.store import PassStore, StoredPass
from h3run.schedule.plan import Plan, PlannedPass


@dataclass(frozen=True)
class Chain:
    model: Model
    store: PassStore
    progress: Progress
    upcoming: Sequence[PassRequest] = ()
    on_sketch: OnFrames | None = None
    on_attempt: Callable[[StoredPass], None] = lambda stored: None  # whether it is kept or not

    def passes(self, shot: Shot) -> Iterator[StoredPass]:
        """Each is taken from the store, or else made and put there."""
        return (stored for _, stored, _ in self._walk(shot))

    def passes_with_frames(self, shot: Shot) -> Iterator[tuple[StoredPass, Frames]]:
        """The store has frames only as H.264, so a pass that is taken from it is decoded again."""
        for request, stored, frames in self._walk(shot):
            if frames is None:
                latents = stored.array("video")
                frames = distributed(decode_again, self.model, request=request, latents=latents, progress=self.progress)
            yield stored, frames

    def missing(self, shot: Shot) -> Iterator[str]:
        """A name for each pass from the first that is not stored: the hash of its request and of those before it."""
        image, name, is_stored = shot.first_frame, "", True
        for index in range(shot.plan.passes):
            request = request_of(self.model, shot, index, image)
            if is_stored and (found := self._find(request)):
                image = _image_after(found, shot.plan, index)
            else:
                name, is_stored = json_sha256([name, request.sha256]), False
                yield name

    def _walk(self, shot: Shot) -> Iterator[tuple[PassRequest, StoredPass, Frames | None]]:
        image, count = shot.first_frame, shot.plan.passes
        for index in range(count):
            if count > 1:
                self.progress(Stage.PASSES, index, count)
            request = request_of(self.model, shot, index, image)
            stored, frames = self._kept_attempt(shot, index, request)
            for note in failure_notes(shot.plan.chain[index], stored):
                log.warning(note)
            yield request, stored, frames
            image = _image_after(stored, shot.plan, index)
        if count > 1:
            self.progress(Stage.PASSES, count, count)

    def _kept_attempt(self, shot: Shot, index: int, request: PassRequest) -> Made:
        if shot.recorded and index < len(recorded := shot.recorded.result.passes):
            stored, frames = self._find_or_make(replace(request, seed=recorded[index].seed))
            return replace(stored, attempts=recorded[index].attempts), frames
        if shot.attempts == 1:
            return self._find_or_make(request)
        return best_attempt(request, shot.plan, index, shot.attempts, self._find_or_make)

    def _find_or_make(self, request: PassRequest) -> Made:
        found = self._find(request)
        stored, frames = (found, None) if found else self._make_in_less_memory_if_needed(request)
        self.on_attempt(stored)
        return stored, frames

    def _find(self, request: PassRequest) -> StoredPass | None:
        return self.store.find(request, self.model.kernels.names())

    def _make_in_less_memory_if_needed(self, request: PassRequest) -> Made:
        with self.model.hardware.running():
            try:
                return self._make(request)
            except torch.OutOfMemoryError:
                if not distributed(Model.stream_more, self.model):
                    raise
            # Outside the handler, whose traceback holds on to the failed pass's tensors.
            log.warning("out of GPU memory, so the pass starts again with fewer weights on the card")
            if self.model.hardware.group.size > 1:  # each may have run out at another block
                distributed(Model.unload, self.model)
            return self._make(request)

    def _make(self, request: PassRequest) -> Made:
        watch = Stopwatch(self.model.hardware)
        asked = {"request": request, "upcoming": self.upcoming, "progress": self.progress}
        with watch.stage("load"):
            distributed(load_for, self.model, **asked)
        if found := self._find(request):  # loading may have given up a kernel, as it did for an earlier run
            return found, None
        with SilentWriter(mp4 := io.BytesIO(), *request.image.size) as writer:
            finished = distributed(make_pass, self.model, **asked, on_frames=writer.add, on_sketch=self.on_sketch)
            with watch.stage("encode_video"):
                writer.finish()
        made = finished.made.model_copy(update={"seconds": finished.made.seconds | watch.seconds})
        return self.store.add(request, replace(finished, made=made), mp4.getvalue()), finished.frames


def _image_after(stored: StoredPass, plan: Plan, index: int) -> Image.Image:
    """What the next pass starts from. At a cue it is the frame as the video shows it, which is what a take gets."""
    if any(following.is_at_a_cue for following in plan.chain[index + 1 : index + 2]):
        return last_shown(stored, plan.chain[index])
    return Image.fromarray(stored.array("last_frame"))


def last_shown(stored: StoredPass, planned: PlannedPass) -> Image.Image:
    return Image.fromarray(own_frame(stored.array("mp4").tobytes(), planned.shown[-1]).pixels())
