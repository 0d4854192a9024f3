"""Which row is what: groups, order, positions and the mask hash of one pass. Imports no torch."""

import hashlib
import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, NDArray

from h3run.errors import InputError
from h3run.routing.patch import RouteTable, RowGroup, Rules
from h3run.schedule import grid

VIDEO_TAG, TEXT_TAG, AUDIO_TAG = 0, 1, 2
AUDIO_CHANNELS = 2
AUDIO_STEPS_PER_SECOND = 40
_TIME_PER_FRAME = AUDIO_STEPS_PER_SECOND / grid.FPS


def audio_steps(frames: int) -> int:
    return round(frames / grid.FPS * AUDIO_STEPS_PER_SECOND)


@dataclass(frozen=True)
class Layout:
    """The rows of one guidance branch of one pass.

    Upstream orders them head | clauses | first frame | any last frame | audio | video. The engine moves the clauses to
    the end, so that the rows that all read each other lie together. Per-row arrays here are in upstream's order.
    """

    head_rows: int
    vision_rows: tuple[int, int]  # within the head, with the start and end markers
    clause_rows: tuple[int, ...]  # one count for each slot, or none at all
    slots: int
    rows_high: int
    rows_wide: int
    audio_steps: int
    last_vision_rows: tuple[int, int] | None = None  # of a last frame

    @property
    def slot_rows(self) -> int:
        return self.rows_high * self.rows_wide

    @property
    def image_rows(self) -> int:
        """Of the first frame, and of any last frame."""
        return self.slot_rows * (2 if self.last_vision_rows else 1)

    @property
    def text_rows(self) -> int:
        return self.head_rows + sum(self.clause_rows)

    @property
    def audio_rows(self) -> int:
        return AUDIO_CHANNELS * self.audio_steps

    @property
    def static_rows(self) -> int:
        return self.head_rows + self.image_rows + self.audio_rows

    @property
    def static_groups(self) -> dict[str, int]:
        """Each one's name and rows."""
        last = {"the last frame": self.slot_rows} if self.last_vision_rows else {}
        return {"the head": self.head_rows, "the first frame": self.slot_rows, **last, "the audio": self.audio_rows}

    @property
    def dense_rows(self) -> int:
        """The number of rows that are not clauses."""
        return self.static_rows + self.slots * self.slot_rows

    @property
    def rows(self) -> int:
        return self.dense_rows + sum(self.clause_rows)

    @cached_property
    def groups(self) -> list[RowGroup]:
        """The groups of rows, in the engine's order."""
        video = [RowGroup("video", slot) for slot in range(self.slots)]
        clauses = [RowGroup("clause", slot) for slot in range(len(self.clause_rows))]
        return [*[RowGroup("static")] * len(self.static_groups), *video, *clauses]

    @property
    def group_sizes(self) -> list[int]:
        return [*self.static_groups.values(), *[self.slot_rows] * self.slots, *self.clause_rows]

    def engine_groups(self) -> NDArray[np.int64]:
        """Each row's index in `groups`, in the engine's order."""
        return np.repeat(np.arange(len(self.groups)), self.group_sizes)

    def upstream_groups(self) -> NDArray[np.int64]:
        return self.engine_groups()[np.argsort(self.engine_order())]

    def engine_order(self) -> NDArray[np.int64]:
        """For each of the engine's rows, its place in upstream's order."""
        return np.r_[0 : self.head_rows, self.text_rows : self.rows, self.head_rows : self.text_rows]

    def allowed(self, table: RouteTable) -> NDArray[np.bool_]:
        """[reader group, key group]. With no clauses there is no mask."""
        if not self.clause_rows:
            return np.ones((len(self.groups),) * 2, dtype=bool)
        return np.array([[table.allows(reader, key) for key in self.groups] for reader in self.groups])

    def mask_sha256(self, table: RouteTable) -> str | None:
        """The hash of upstream's packed mask. Rows of a group are equal, so the mask is never built."""
        if not self.clause_rows:
            return None
        row_groups = self.upstream_groups()
        packed = np.ascontiguousarray(np.packbits(self.allowed(table)[:, row_groups], axis=1))
        digest = hashlib.sha256()
        for group in row_groups:
            digest.update(packed[group].data)
        return digest.hexdigest()

    def tags(self) -> NDArray[np.int64]:
        counts = [self.text_rows, self.image_rows, self.audio_rows, self.slots * self.slot_rows]
        tags = np.repeat([TEXT_TAG, VIDEO_TAG, AUDIO_TAG, VIDEO_TAG], counts)
        for rows in filter(None, (self.vision_rows, self.last_vision_rows)):
            tags[slice(*rows)] = VIDEO_TAG
        return tags

    def check_clauses(self, rules: Rules) -> None:
        if not self.clause_rows:
            rules.reads.check_without_clauses()
        elif rules.clause_time == "slot" and self._first_clause_time < self.head_rows:
            raise InputError(
                f"the clauses are too short: {self.slots} slots need {math.ceil(self._slot_times[-1] + 1)} tokens in "
                f"all, so that their times come after the prompt's, and these have {sum(self.clause_rows)}"
            )

    def positions(self, rules: Rules) -> NDArray[np.float64]:
        """[rows, (t, y, x)]"""
        start, slot_times = self.text_rows, self._slot_times
        y, x = self._axis(self.rows_high), self._axis(self.rows_wide)
        text_times = np.arange(start, dtype=np.float64)
        if self.clause_rows and rules.clause_time == "slot":
            text_times[self.head_rows :] = np.repeat(self._first_clause_time + slot_times, self.clause_rows)

        steps = start + np.arange(self.audio_steps)
        last_time = start + _TIME_PER_FRAME * (grid.slot_start(self.slots) - 1)  # the last frame's, not its slot's
        images = [start, last_time] if self.last_vision_rows else start
        parts: list[tuple[ArrayLike, ...]]
        parts = [(text_times, 0, 0), (images, y, x), (steps, 0, x[0]), (steps, 0, x[-1]), (start + slot_times, y, x)]
        return np.concatenate([np.stack(np.meshgrid(*axes, indexing="ij"), -1).reshape(-1, 3) for axes in parts])

    @property
    def _slot_times(self) -> NDArray[np.float64]:
        return _TIME_PER_FRAME * np.array([grid.slot_start(slot) for slot in range(self.slots)])

    @property
    def _first_clause_time(self) -> float:
        return self.text_rows - self._slot_times[-1] - 1

    def _axis(self, rows: int) -> NDArray[np.float64]:
        side = math.sqrt(self.slot_rows)
        return 32 * ((1 - rows / side) / 2 + np.arange(rows) / side)
