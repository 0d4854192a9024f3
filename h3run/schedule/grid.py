"""Frames, slots and passes: the model's clock."""

import hashlib
import math

FPS = 24
TRAINED_FRAMES = 124
TRAINED_SLOTS = 37
SLOT_FRAMES = 4  # at most
LEAST_DECODED_FRAMES = 22
PASS_STRIDE = TRAINED_FRAMES - 1  # a chained pass starts on the last frame of the one before
ROW_PIXELS = 32  # one row of the sequence covers a square of this side

_GRACE_SECONDS = 0.005
_SLOT_OFFSETS = (0, 1, 5, 9, 13)


def slot_start(slot: int) -> int:
    """A slot's first frame within its pass. Widths repeat 1, 4, 4, 4, 4."""
    return 17 * (slot // 5) + _SLOT_OFFSETS[slot % 5]


def slot_count(pass_frames: int) -> int:
    return (pass_frames - 5) // 17 * 5 + 2


def valid_frame_counts(frames: int) -> list[int]:
    """The nearest pass lengths, 17k+5, below and above: just one if `frames` is valid."""
    return _neighbours(frames, step=17, least=5)


def valid_slot_counts(slots: int) -> list[int]:
    """The nearest slot counts, 5k+2, below and above: just one if `slots` is valid."""
    return _neighbours(slots, step=5, least=2)


def _neighbours(count: int, step: int, least: int) -> list[int]:
    steps = max(count - least, 0) / step
    return sorted({least + step * math.floor(steps), least + step * math.ceil(steps)})


def either(counts: list[int]) -> str:
    return " or ".join(map(str, counts))


def frame_from(seconds: float) -> int:
    """The first frame that starts at or after a time. Up to 5 ms late counts as on time."""
    return math.ceil(round((seconds - _GRACE_SECONDS) * FPS, 6))


def frame_around(seconds: float) -> int:
    """The frame that a time lies in."""
    return math.floor(round(seconds * FPS, 6))


def passes_for(frames: int, stride: int = PASS_STRIDE) -> int:
    return max(1, math.ceil((frames - 1) / stride))


def new_frames(pass_index: int, passes: int, video_frames: int, stride: int = PASS_STRIDE) -> tuple[int, int]:
    """The video's frames that come from a pass, end excluded. A later pass's first only repeats the one before it."""
    first = stride * pass_index + 1 if pass_index else 0
    return first, video_frames if pass_index == passes - 1 else stride * (pass_index + 1) + 1


def pass_seed(seed: int, pass_index: int, kept_frames: int = 0) -> int:
    """A video's first pass has the run's seed. Later ones are hashed, so that no two in a shot start from one noise."""
    if pass_index == kept_frames == 0:
        return seed
    place = f"{pass_index}:{kept_frames}" if kept_frames else pass_index
    return _hashed(f"{seed}:{place}")


def attempt_seed(seed: int, attempt: int) -> int:
    """The first attempt has the pass's own seed, so it is the pass that a run with one attempt makes."""
    return _hashed(f"{seed}:attempt {attempt}") if attempt else seed


def _hashed(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:4], "big")
