"""What a video does at each frame. Only a few frames are in memory at a time."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from h3run.media.frames import at_our_rate, first_shown
from h3run.progress import Progress, silent
from h3run.schedule.grid import FPS
from h3run.verdicts.camera import Floats, camera_motion
from h3run.verdicts.flow import flow_between
from h3run.verdicts.tracks import Grey, follow

_LONGER_SIDE = 480
_LEAST_FRAMES_IN_A_FIT, _MOST_FRAMES_IN_A_FIT = 5, 18
_FRAMES_AHEAD = 24
_SPLIT_COST = 0.5  # one more fit costs as much as so many frames whose flow is wholly unlike the rest of their fit
_FLOW_WEIGHTS = (1, 1, 0.3, 0.3)  # a growth or a shear of 1 moves the usual pixel about 0.3 picture widths
_LONGER_PREFERENCE = 0.02  # a fit's cost falls by this for each frame, since a longer fit sees depth better
_STILL_FLOW = 0.0003  # slower flow is noise
_NEIGHBOURS = 4
_LEAST_TEXTURE_AT_A_CUT = 0.15
_LEAST_JUMP, _JUMP_AGAINST_NEIGHBOURS = 0.012, 5
_LEAST_MOVEMENT_AROUND_A_PAUSE = 0.001


@dataclass(frozen=True)
class Measured:
    """A row for each frame: how the picture got there from the one before. Frame 0's is empty."""

    flow: Floats  # [frames, (right, down, growth, shear)], as `flow_between` gives them
    camera: Floats  # [frames, (pan left, tilt up, left, forward)] a second. Not a number where nothing was followed
    is_flat: NDArray[np.bool_]
    texture: Floats
    movement: Floats  # how far the faster corners moved, in lengths of the picture's longer side
    width: int

    def cuts(self) -> list[int]:
        """The frames that do not follow from the one before, although their neighbours do."""
        is_lost = np.isnan(self.movement) & (self.texture >= _LEAST_TEXTURE_AT_A_CUT)
        cuts = []
        for frame in np.flatnonzero(is_lost | (self.movement > _LEAST_JUMP)).tolist():
            around = self._around(frame)
            if np.isfinite(around).sum() >= max(len(around) - 1, 1):  # a stray frame has a cut on either side
                usual = np.sort(around[np.isfinite(around)])[-2:][0]
                if is_lost[frame] or self.movement[frame] > _JUMP_AGAINST_NEIGHBOURS * usual:
                    cuts.append(frame)
        return cuts

    def slowing_at(self, join: int) -> float:
        """The movement where a pass begins, as a share of that around it. 1 if there is none to compare with."""
        usual, own = np.median(self._around(join)), self.movement[join : join + 2].min()
        return float(own / usual) if usual > _LEAST_MOVEMENT_AROUND_A_PAUSE and np.isfinite(own) else 1

    def _around(self, frame: int) -> Floats:
        before, after = slice(max(frame - _NEIGHBOURS, 1), frame), slice(frame + 1, frame + 1 + _NEIGHBOURS)
        return np.r_[self.movement[before], self.movement[after]]


def measure(
    video: Path | NDArray[np.uint8], frames: int, joins: Iterable[int] = (), progress: Progress = silent
) -> Measured:
    """Measure the first `frames` of a file, or of RGB frames in memory. The keys play no part.

    No fit reaches across one of the `joins`, so that a pass is measured in a long video as it is alone.
    """
    ends = {frames, *joins}
    width, height = first_shown(video).size if isinstance(video, Path) else (video.shape[2], video.shape[1])
    measured = Measured(
        flow=np.zeros((frames, 4)),
        camera=np.full((frames, 4), np.nan),
        is_flat=np.zeros(frames, bool),
        texture=np.zeros(frames),
        movement=np.full(frames, np.nan),
        width=width,
    )
    pictures = _greys(video, width, height)
    waiting, start = [next(pictures)], 1  # the frames from `start - 1` on, whose corners are still to be followed

    def read_flow(until: int) -> None:
        if fresh := list(islice(pictures, max(min(until, frames) - (first := start - 1 + len(waiting)), 0))):
            measured.flow[first : first + len(fresh)] = flow_between([waiting[-1], *fresh])
            waiting.extend(fresh)

    read_flow(start + _FRAMES_AHEAD)
    with ThreadPoolExecutor(1) as beside:
        while start < frames:
            progress("measure", start - 1, frames - 1)
            until = min(start + _FRAMES_AHEAD, *(end for end in ends if end > start))
            length = _next_fit_length(measured.flow[start:until])
            following = beside.submit(_follow_the_camera, waiting[: length + 1], measured, start)
            read_flow(start + length + _FRAMES_AHEAD)
            following.result()
            waiting, start = waiting[length:], start + length
    progress("measure", frames - 1, frames - 1)
    return measured


def _follow_the_camera(window: list[Grey], into: Measured, start: int) -> None:
    for tracks in follow(window):
        motion, rows = camera_motion(tracks), slice(start, start := start + len(tracks.places) - 1)
        into.camera[rows], into.is_flat[rows], into.texture[rows] = motion.steps * FPS, motion.is_flat, tracks.texture
        if tracks.places.size:
            into.movement[rows] = np.percentile(np.linalg.norm(np.diff(tracks.places, axis=0), axis=2), 70, axis=1)


def _next_fit_length(flow: Floats) -> int:
    """How many of these frames to fit together. A fit ends where the flow changes, or two motions could cancel."""
    flow = flow * _FLOW_WEIGHTS
    flow /= np.sqrt((flow**2).sum(1).mean()) + _STILL_FLOW
    # Optimal partitioning: from each frame on, the least cost of all fits to the end, and the first one's length.
    best = {len(flow): (0.0, 0)}
    for start in reversed(range(len(flow))):
        lengths = range(_LEAST_FRAMES_IN_A_FIT, _MOST_FRAMES_IN_A_FIT + 1)
        if costs := [
            (length * flow[start : start + length].var(0).sum() + _SPLIT_COST + best[start + length][0], length)
            for length in lengths
            if start + length in best
        ]:
            best[start] = min(costs, key=lambda it: it[0] - _LONGER_PREFERENCE * it[1])
    return best[0][1] if 0 in best else len(flow)


def _greys(video: Path | NDArray[np.uint8], width: int, height: int) -> Iterator[Grey]:
    scale = min(1, _LONGER_SIDE / max(width, height))
    size = max(round(width * scale), 16), max(round(height * scale), 16)
    if isinstance(video, Path):
        return (shown.pixels(size, "gray") for shown in at_our_rate(video))
    greys = (cv2.cvtColor(np.ascontiguousarray(frame), cv2.COLOR_RGB2GRAY) for frame in video)
    return (np.asarray(cv2.resize(grey, size, interpolation=cv2.INTER_AREA), np.uint8) for grey in greys)
