"""Formats with an entry for each frame: ABot's, h3-hrx's, tick lists, and upstream's action matrix."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from h3run import limits
from h3run.documents import errors_in, validate
from h3run.errors import InputError
from h3run.schedule import grid
from h3run.schedule.formats.conversion import Conversion, keys_down, left_out, named_fields
from h3run.schedule.keys import meant_by
from h3run.schedule.length import length_of
from h3run.schedule.timeline import Timeline, Unit

_KEYS_WITH_NO_CLAUSE = ("Q", "E", "SPACE")
_MATRIX_KEYS = ("W", "A", "S", "D", "Q", "E", "I", "J", "K", "L", "SPACE")
_MATRIX_COLUMNS, _YAW_COLUMN = 17, 12
_SHARP_DEGREES_A_FRAME = 0.9


def read_abot(content: dict[str, Any]) -> Conversion:
    recording, frames = named_fields(content), []
    unread: list[str] = []
    for index, frame in enumerate(recording.pop("frames")):
        with errors_in(f"frames[{index}]"):
            if "keys" not in (fields := named_fields(frame)):
                raise InputError("has no keys")
            frames.append(keys_down(fields.pop("keys")))
            unread += fields
    rate = {"fps": recording.pop("fps")} if "fps" in recording else {}
    keys = _recorded(frames)
    return Conversion(rate | keys.fields, keys.notes + left_out("fields", [*recording, *unread]))


def read_key_lists(content: list[Any], unit: Unit | None, fps: float | None) -> Conversion:
    if unit is None and len(content) == grid.TRAINED_SLOTS:
        raise InputError(f"its {len(content)} entries could be frames, or one pass's slots: say which with `unit`")
    if unit == "seconds":
        raise InputError("its entries are frames or slots, not seconds")
    entries = []
    for index, entry in enumerate(content):
        with errors_in(f"[{index}]"):
            entries.append(keys_down(entry))
    keys = _recorded(entries)
    if unit == "slots":
        return Conversion({"slots": keys.fields["frames"]}, keys.notes)
    return Conversion(_one_pass(len(entries), fps) | keys.fields, keys.notes)


def read_ticks(content: list[Any], fps: float | None) -> Conversion:
    frames = []
    unread: list[str] = []
    for index, tick in enumerate(content):
        with errors_in(f"[{index}]"):
            fields = named_fields(tick)
            frames.append([_tick_action(part, fields.pop(part, None)) for part in ("move", "view")])
            unread += fields
    return Conversion(_one_pass(len(frames), fps) | _recorded(frames).fields, left_out("fields", unread))


def read_action_matrix(path: Path) -> Conversion:
    matrix = _load_matrix(path)
    pressed = matrix[:, : len(_MATRIX_KEYS)].tolist()
    keys = _recorded([[key for key, down in zip(_MATRIX_KEYS, row, strict=True) if down] for row in pressed])
    fields: dict[str, Any] = {"fps": grid.FPS} | _one_pass(len(matrix), None) | keys.fields

    # F is not recorded: upstream finds it for each slot, from how fast the camera turned.
    starts = length_of(validate(Timeline, fields)).slot_starts()
    for slot, (start, end) in enumerate(pairwise(starts)):
        panning = [frame for frame in fields["frames"][start:end] if "J" in frame or "L" in frame]
        until = starts[slot + 2] if end - start == 1 and slot + 2 < len(starts) else end
        if panning and round(abs(float(matrix[start:until, _YAW_COLUMN].mean())), 6) >= _SHARP_DEGREES_A_FRAME:
            for frame in panning:
                frame.append("F")
    return Conversion(fields, [*keys.notes, "Of the camera's measured motion, only the yaw matters: it gives F."])


def _load_matrix(path: Path) -> Any:
    import numpy as np

    try:
        matrix = np.lib.format.open_memmap(path, mode="r")
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"cannot be read as an array of numbers: {error}") from None
    if matrix.ndim != 2 or matrix.shape[1] != _MATRIX_COLUMNS or not len(matrix) or matrix.dtype.kind not in "biuf":
        raise InputError(f"an action matrix has [frames, {_MATRIX_COLUMNS}] numbers, not {matrix.shape} {matrix.dtype}")
    if len(matrix) > limits.VIDEO_SECONDS * grid.FPS:
        raise InputError(f"the matrix has {len(matrix):,} frames, and the limit is an hour")
    unclear = ~np.isin(matrix[:, : len(_MATRIX_KEYS)], (0, 1)).all(1) | ~np.isfinite(matrix[:, _YAW_COLUMN])
    if unclear.any():
        raise InputError(f"row {unclear.argmax()}: each key should be 0 or 1, and the yaw a finite number")
    return np.array(matrix, np.float64)


def _tick_action(part: str, written: Any) -> str:
    meant = meant_by(written) if isinstance(written, str) else []
    if part == "move" and len(meant) > 1:
        meant = [name for name in meant if name.startswith("strafe")]
    if written is not None and len(meant) != 1:
        raise InputError(f'{part}: {written!r:.60} is not an action such as "go forward", "turn left" or "no-op"')
    return meant[0] if meant else ""


def _one_pass(frames: int, fps: float | None) -> dict[str, Any]:
    """These tools make one pass of all the frames that they are given."""
    fits = fps in (None, grid.FPS) and grid.valid_frame_counts(frames) == [frames]
    return {"num_frames": frames} if fits and grid.LEAST_DECODED_FRAMES <= frames <= limits.PASS_FRAMES else {}


def _recorded(frames: Sequence[list[str]]) -> Conversion:
    unknown = Counter(key.upper() for frame in frames for key in frame if key.upper() in _KEYS_WITH_NO_CLAUSE)
    notes = [
        f"H3-World has no {key.title()} key. It is down in {count} of {len(frames)} frames, and was left out."
        for key, count in unknown.items()
    ]
    kept = [[key for key in frame if key.upper() not in unknown] for frame in frames]
    return Conversion({"pooling": "max", "frames": kept}, notes)
