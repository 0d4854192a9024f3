"""The paper's measure: how the whole picture moves from frame to frame, by Farneback optical flow."""

from collections.abc import Sequence
from itertools import pairwise

import cv2
import numpy as np
from numpy.typing import NDArray

_WIDTH = 160  # every video is measured at this width, so that sizes compare
_MARGIN = 6  # what enters or leaves the picture has no flow
_GAIN = 16.0  # OpenCV damps the flow of soft scenes by a constant; stronger contrast outweighs it
_LEAST_CURVATURE = 0.15  # grey levels per pixel squared; an even gradient shows no movement


def flow_between(frames: Sequence[NDArray[np.uint8]]) -> NDArray[np.float64]:
    """[frames - 1, (right, down, growth, shear)] of grey frames. The slide is in picture widths."""
    return np.array([_movement(*pair) for pair in pairwise(map(_softened, frames))]) / (_WIDTH, _WIDTH, 1, 1)


def _softened(frame: NDArray[np.uint8]) -> NDArray:
    height = max(round(frame.shape[0] * _WIDTH / frame.shape[1]), 4 * _MARGIN)
    method = cv2.INTER_AREA if frame.shape[1] > _WIDTH else cv2.INTER_CUBIC
    return cv2.GaussianBlur(cv2.resize(frame.astype(np.float32), (_WIDTH, height), interpolation=method), (0, 0), 1.5)


def _movement(before: NDArray, after: NDArray) -> list[float]:
    """The slide and the zoom that best fit the flow of the textured pixels, and how much faster lower ones slide."""
    inside = np.s_[_MARGIN:-_MARGIN, _MARGIN:-_MARGIN]
    across, down = (
        np.abs(cv2.Sobel(before, cv2.CV_32F, *order, ksize=1))[inside] > _LEAST_CURVATURE for order in ((2, 0), (0, 2))
    )
    textured = across | down
    if textured.sum() < 2:
        return [0.0] * 4
    flow = cv2.calcOpticalFlowFarneback(
        before * _GAIN, after * _GAIN, np.zeros((*before.shape, 2), np.float32), 0.5, 3, 15, 3, 5, 1.2, 0
    )[inside][textured]
    places = np.argwhere(textured)[:, ::-1] - (np.array(textured.shape[::-1]) - 1) / 2
    centre = places.mean(0)
    expansion = ((places - centre) * flow).sum() / ((places - centre) ** 2).sum()
    lowness = places[:, 1] - centre[1]
    shear = lowness @ flow[:, 0] / max(lowness @ lowness, 1)
    return [*(flow.mean(0) - expansion * centre), expansion, shear]
