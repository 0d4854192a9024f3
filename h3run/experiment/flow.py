"""How the whole picture moves from frame to frame, by Farneback optical flow."""

from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from h3run.record.frames import first_shown, read_frames
from h3run.schedule.grid import FPS

Floats = NDArray[np.float64]

_WIDTH = 160  # every video is measured at this width, so that its size does not change a verdict
_MARGIN = 6  # what enters or leaves the picture has no flow
_GAIN = 16.0  # OpenCV damps the flow of soft scenes by a constant; stronger contrast outweighs it
_LEAST_CURVATURE = 0.15  # grey levels per pixel squared; an even gradient shows no movement


@dataclass(frozen=True)
class Flow:
    """One entry for each frame but the first: how the scene moved to get there."""

    frames: Floats  # on the timeline's clock of 24 frames a second
    right: Floats  # picture widths a second
    down: Floats
    expansion: Floats  # growth a second
    texture: Floats  # [entries, (across, down)]: the share of the picture that can show such a movement
    rate: float
    width: int

    @property
    def video_frames(self) -> float:
        return (len(self.frames) + 1) * FPS / self.rate

    def between(self, start: float, end: float) -> NDArray[np.bool_]:
        return (self.frames >= start) & (self.frames < end)

    def pixels(self, speeds: Floats, start: float, end: float) -> float:
        """The distance covered, in the video's own pixels."""
        return float(speeds[self.between(start, end)].sum() * self.width / self.rate)


def measure_flow(video: Path) -> Flow:
    first = first_shown(video)
    rate, width = 1 / first.end, first.size[0]
    measured = np.array([_movement(*pair) for pair in pairwise(map(_grey, read_frames(video)))]).reshape(-1, 5)
    right, down, expansion = (measured[:, :3] * rate / (_WIDTH, _WIDTH, 1)).T
    frames = np.arange(1, len(measured) + 1) * FPS / rate
    return Flow(frames, right, down, expansion, measured[:, 3:], rate, width)


def _grey(frame: NDArray[np.uint8]) -> NDArray:
    height = max(round(frame.shape[0] * _WIDTH / frame.shape[1]), 4 * _MARGIN)
    grey = cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY).astype(np.float32)
    method = cv2.INTER_AREA if frame.shape[1] > _WIDTH else cv2.INTER_CUBIC
    return cv2.GaussianBlur(cv2.resize(grey, (_WIDTH, height), interpolation=method), (0, 0), 1.5)


def _movement(before: NDArray, after: NDArray) -> list[float]:
    """The slide and the zoom that best fit the flow of the textured pixels, then the shares of those."""
    inside = np.s_[_MARGIN:-_MARGIN, _MARGIN:-_MARGIN]
    across, down = (
        np.abs(cv2.Sobel(before, cv2.CV_32F, *order, ksize=1))[inside] > _LEAST_CURVATURE for order in ((2, 0), (0, 2))
    )
    textured = across | down
    if textured.sum() < 2:
        return [0.0] * 5
    flow = cv2.calcOpticalFlowFarneback(
        before * _GAIN, after * _GAIN, np.zeros((*before.shape, 2), np.float32), 0.5, 3, 15, 3, 5, 1.2, 0
    )[inside][textured]
    places = np.argwhere(textured)[:, ::-1] - (np.array(textured.shape[::-1]) - 1) / 2
    centre = places.mean(0)
    expansion = ((places - centre) * flow).sum() / ((places - centre) ** 2).sum()
    return [*(flow.mean(0) - expansion * centre), expansion, across.mean(), down.mean()]
