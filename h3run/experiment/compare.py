"""Where, and by how much, two videos differ."""

import math
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from h3run.media.frames import read_frames
from h3run.schedule.plan import Plan


class Difference(BaseModel, frozen=True):
    """Measured on the MP4 files, so the codec's own error, about 40 dB, is a ceiling for all but equal videos."""

    psnr: float | None
    """In dB. None if the videos are the same."""
    slot_error: list[float]
    """Root mean square, in levels of 255."""


def compare(video: Path, other: Path, plan: Plan) -> Difference:
    pairs = zip(read_frames(video), read_frames(other), strict=True)
    squared = np.array([np.square(ours.astype(np.float32) - theirs).mean() for ours, theirs in pairs])
    return Difference(
        psnr=round(10 * math.log10(255**2 / squared.mean()), 2) if squared.any() else None,
        slot_error=[round(math.sqrt(squared[slice(*slot.frames)].mean()), 2) for slot in plan.shown_slots()],
    )
