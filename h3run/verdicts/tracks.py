"""Corners of the scene, followed from frame to frame."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

Grey = NDArray[np.uint8]
Points = NDArray[np.float32]

_CELLS = 330  # each cell gives at most one corner, so that a patch of fine detail cannot outvote the rest
_LEAST_CORNER = 2e-5  # a corner must be stronger than what rounding and a codec leave on an even wall
_PATCH = (24, 20)  # OpenCV vectorises a width that is a multiple of 8
_ROUND_TRIP_PIXELS = 0.7
_LEAST_SURVIVING = 0.3
_LEAST_CORNERS = 12
_MOST_REACH = 0.15  # in longer sides of the picture. Over a wider turn, the depths change too much for one fit
_LEAST_STEPS = 3
_AMPLE_TEXTURE, _LEAST_SIDE = 0.35, 200


@dataclass(frozen=True)
class Tracks:
    places: Points
    """[frames, corners, 2], from the picture's centre, in lengths of its longer side. Empty if all were lost."""
    texture: float
    """The share of the picture that has a corner."""


def follow(frames: Sequence[Grey]) -> Iterator[Tracks]:
    """When too few corners are left, or they have gone far, new tracks start on the last frame of the old ones."""
    frames = _at_a_scale_with_corners(frames)
    start, size = 0, np.array(frames[0].shape[::-1], np.float32)
    while start < len(frames) - 1:
        corners, texture = _corners(frames[start])
        places, enough = corners[None], max(_LEAST_CORNERS, _LEAST_SURVIVING * len(corners))
        for index in range(start, len(frames) - 1):
            moved, is_found = _step(frames[index], frames[index + 1], places[-1])
            if is_found.sum() < enough:
                break
            places = np.concatenate([places, moved[None]])[:, is_found]
            reach = np.percentile(np.linalg.norm(places[-1] - places[0], axis=1), 90) / size.max()
            if reach > _MOST_REACH and min(len(places), len(frames) - index - 1) > _LEAST_STEPS:
                break
        if len(places) > 1:
            yield Tracks((places - (size - 1) / 2) / size.max(), texture)
        else:
            yield Tracks(np.zeros((2, 0, 2), np.float32), texture)
        start += max(len(places) - 1, 1)


def _at_a_scale_with_corners(frames: Sequence[Grey]) -> list[Grey]:
    """Halve the frames while they have few corners: a soft scene has more corners when it is smaller."""
    softened = [np.asarray(cv2.GaussianBlur(frame, (0, 0), 0.8), np.uint8) for frame in frames]
    if max(frames[0].shape) < 2 * _LEAST_SIDE or min(frames[0].shape) < 64 or _corners(softened[0])[1] > _AMPLE_TEXTURE:
        return softened
    return _at_a_scale_with_corners([np.asarray(cv2.pyrDown(frame), np.uint8) for frame in frames])


def _corners(frame: Grey) -> tuple[Points, float]:
    side, margin = max(round((frame.size / _CELLS) ** 0.5), 2), 4
    strength = cv2.cornerMinEigenVal(frame, 7)[margin:-margin, margin:-margin]
    rows, columns = strength.shape[0] // side, strength.shape[1] // side
    squares = strength[: rows * side, : columns * side].reshape(rows, side, columns, side).swapaxes(1, 2)
    cells = squares.reshape(rows, columns, side * side)
    row, column = np.nonzero(cells.max(2) > _LEAST_CORNER)
    down, across = np.divmod(cells.argmax(2)[row, column], side)
    corners = np.stack([column * side + across, row * side + down], 1) + margin
    return corners.astype(np.float32), len(corners) / max(rows * columns, 1)


def _step(before: Grey, after: Grey, corners: Points) -> tuple[Points, NDArray[np.bool_]]:
    """A corner is found if following it back leads to where it was."""
    if not len(corners):
        return corners, np.ones(len(corners), bool)
    there, is_there = _tracked(before, after, corners)
    back, is_back = _tracked(after, before, there)
    is_inside = ((there >= 2) & (there <= np.array(after.shape[::-1]) - 3)).all(1)
    return there, is_there & is_back & is_inside & (np.linalg.norm(back - corners, axis=1) < _ROUND_TRIP_PIXELS)


def _tracked(before: Grey, after: Grey, corners: Points) -> tuple[Points, NDArray[np.bool_]]:
    moved, status, _ = cv2.calcOpticalFlowPyrLK(
        before, after, corners.copy(), corners.copy(), winSize=_PATCH, maxLevel=3, minEigThreshold=1e-6
    )
    return np.asarray(moved, np.float32), status[:, 0] == 1
