"""Where the camera really is in a video of `mini`'s world, from matching each frame to the wall. Uses no judge."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from h3run.schedule.grid import FPS
from h3run.schedule.keys import parse_keys
from training import world

_WINDOW = FPS // 2
_SLOWEST = np.abs(world.speed(frozenset("AKW")))  # on each axis, of any key
_ALLOWED_SHARE = 0.5
_MOST_PICTURE_ERROR = 25
_SPARSE = np.s_[1::3, 1::3]


@dataclass(frozen=True)
class PathScore:
    worst_miss: float
    """The camera's largest miss of a half second's true move, on any axis. 1 is half of that move, or half of the
    slowest key's if that is more."""
    picture_error: float
    """The worst frame's root mean square difference from the wall where it fits best, in levels of 255."""
    drift: float
    """How far the last frame is from the end of the true path, in the wall's pixels."""
    zoom_drift: float
    """The same in log zoom."""

    @property
    def follows(self) -> bool:
        return self.worst_miss <= 1 and self.picture_error <= _MOST_PICTURE_ERROR


def score_path(frames: NDArray[np.uint8], frame_keys: Sequence[str | None]) -> PathScore:
    """`frames` are [frames, 96, 128, 3], and `frame_keys` as `Plan.frame_keys` gives them."""
    if frames.shape != (len(frame_keys), world.HEIGHT, world.WIDTH, 3) or None in frame_keys or len(frames) <= _WINDOW:
        raise ValueError(f"expected over {_WINDOW} frames of {world.WIDTH}×{world.HEIGHT}, and known keys for each")
    speeds = np.stack([world.speed(parse_keys(keys or "")) for keys in frame_keys])
    cameras, errors = track(frames)
    misses = []
    for first in range(len(frames) - _WINDOW):
        end = world.travel(cameras[first], speeds[first : first + _WINDOW + 1])[-1]
        allowed = _ALLOWED_SHARE * np.maximum(np.abs(end - cameras[first]), _WINDOW * _SLOWEST)
        misses.append(np.abs(cameras[first + _WINDOW] - end) / allowed)
    x, y, zoom = (cameras[-1] - world.travel(cameras[0], speeds)[-1]).tolist()
    return PathScore(float(np.max(misses)), float(errors.max()), float(np.hypot(x, y)), abs(zoom))


def track(frames: NDArray[np.uint8]) -> tuple[world.Floats, world.Floats]:
    """Each frame's (x, y, log zoom), and its root mean square difference from that view, in levels of 255."""
    cameras, errors = [_search(frames[0] / np.float32(255))], []
    for frame in frames:
        camera, error = _fit(frame[_SPARSE] / np.float32(255), cameras[-1])
        cameras.append(camera)
        errors.append(255 * error)
    return np.stack(cameras[1:]), np.array(errors, np.float32)


def _search(frame: world.Floats) -> world.Floats:
    """Roughly, over the whole wall at half its size."""
    tiled = np.tile(world.wall()[::2, ::2], (3, 3, 1))
    found = []
    for zoom in np.linspace(world.FARTHEST, world.NEAREST, 15):
        size = np.round(np.array([world.WIDTH, world.HEIGHT]) * np.exp(-zoom) / 2).astype(int)
        seen = cv2.resize(frame, size.tolist(), interpolation=cv2.INTER_AREA)
        least, _, corner, _ = cv2.minMaxLoc(cv2.matchTemplate(tiled, seen, cv2.TM_SQDIFF))
        found.append((least / seen.size, *(2 * np.array(corner) + size - 1), zoom))
    return np.array(min(found)[1:], np.float32)


def _fit(pixels: world.Floats, camera: world.Floats) -> tuple[world.Floats, float]:
    """Gauss-Newton, from a camera nearby."""

    def seen(camera: world.Floats) -> world.Floats:
        return world.view(camera, world.wall())[_SPARSE].ravel()

    nudges = np.diag(np.array([1, 1, 0.02], np.float32))
    slopes = np.stack([seen(camera + nudge) - seen(camera - nudge) for nudge in nudges], 1) / 2
    to_step = nudges @ np.linalg.pinv(slopes.T @ slopes) @ slopes.T
    for _ in range(3):
        camera = camera + to_step @ (pixels.ravel() - seen(camera))
    return camera, float(np.sqrt(np.mean((pixels.ravel() - seen(camera)) ** 2)))
