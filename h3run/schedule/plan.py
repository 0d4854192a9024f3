"""The plan: what the model will be told, and what was lost on the way."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from h3run.schedule import grid
from h3run.schedule.keys import KeyState, clause_for, format_keys, keys_by_clause, parse_keys
from h3run.schedule.timeline import Level, Pooling

Source = Literal["input", "held", "gap"]
Loss = Literal["conflict", "dropped", "duration", "ignored", "order", "rollover", "shift"]
LOST_INPUT = ("conflict", "dropped", "order")
LEFT_OUT_IF_NONE = Field(exclude_if=lambda value: value is None)


class Slot(BaseModel):
    model_config = ConfigDict(frozen=True, validate_by_name=True, serialize_by_alias=True)

    slot: int
    """Counted within its pass."""
    pass_index: int = Field(alias="pass")
    frames: tuple[int, int]
    """Counted in the whole video, end excluded."""
    raw: Annotated[list[str] | None, LEFT_OUT_IF_NONE] = None
    """Each frame's keys, with gaps filled. Only when the input had frames or times."""
    pooled: str | None = None
    keys: str | None = None
    """What is left of `pooled` when opposing keys have cancelled. Both are None for written clauses."""
    source: Source = "input"
    clause: str
    losses: list[Loss] = []
    shift_frames: Annotated[int | None, LEFT_OUT_IF_NONE] = None
    rollover_seconds: Annotated[float | None, LEFT_OUT_IF_NONE] = None
    dropped: Annotated[list[str] | None, LEFT_OUT_IF_NONE] = None
    """States of one hand that found no slot here. "" is a pause."""

    @property
    def lost_input(self) -> list[Loss]:
        """The losses that give the model a state that was not asked for, or keep one from it."""
        return [loss for loss in self.losses if loss in LOST_INPUT]

    @property
    def trained_clause(self) -> str:
        """Its keys in the trained wording, whatever the timeline's. A written clause stays as it is."""
        return self.clause if self.keys is None else clause_for(parse_keys(self.keys))

    @property
    def told_keys(self) -> KeyState | None:
        """None for a written clause that no keys make."""
        return keys_by_clause().get(self.trained_clause)

    def until(self, frame: int) -> "Slot":
        """Without its frames from that one on."""
        start, end = self.frames
        cut = {"frames": (start, frame), "raw": self.raw and self.raw[: frame - start]}
        return self if end <= frame else self.model_copy(update=cut)


class PlannedPass(BaseModel):
    model_config = ConfigDict(frozen=True)

    frames: tuple[int, int]
    """The video's frames that come from it, end excluded. Unless it is the first, it starts on the one before."""
    pass_frames: int
    """How many it makes, shown or not."""
    slots: tuple[int, int]
    """Its places in the plan's `slots` and `clauses`."""
    prompt: str | None
    seed: int
    is_at_a_cue: bool

    @property
    def start(self) -> int:
        return max(self.frames[0] - 1, 0)

    @property
    def shown(self) -> range:
        """Its `frames`, counted within the pass."""
        return range(self.frames[0] - self.start, self.frames[1] - self.start)


class Plan(BaseModel):
    model_config = ConfigDict(frozen=True)

    level: Level
    pooling: Pooling | None
    num_frames: int
    """Of the whole video."""
    passes: int
    pass_frames: int
    """Of the first pass."""
    padding_frames: int
    """Frames after the timeline's end."""
    chain: list[PlannedPass]
    clauses: list[str]
    slots: list[Slot]
    notes: list[str]
    kept_frames: int = Field(0, exclude_if=lambda frames: not frames)
    """Of another video, which this one goes on from. The first pass starts on the last of them."""
    kept_slots: list[Slot] = Field([], exclude=True)
    """What those frames were told, as far as that is known."""

    @property
    def slots_in_pass(self) -> int:
        return grid.slot_count(self.pass_frames)

    def clauses_of(self, pass_index: int) -> list[str]:
        return self.clauses[slice(*self.chain[pass_index].slots)]

    def new_frames(self, pass_index: int) -> tuple[int, int]:
        return self.chain[pass_index].frames

    def shown_slots(self) -> list[Slot]:
        """The slots that tile the frames. The last may reach past the video's end."""
        shown = list(self.kept_slots)
        for planned in self.chain:
            first, end = planned.frames
            own = [slot for slot in self.slots[slice(*planned.slots)] if first <= slot.frames[0] < end]
            shown += own if end == self.num_frames else [slot.until(end) for slot in own]
        return shown

    def frame_slots(self) -> list[Slot | None]:
        """Each frame's slot. None where there is no clause, or none is known."""
        frames: list[Slot | None] = [None] * self.num_frames
        for slot in self.shown_slots():
            start, end = slot.frames[0], min(slot.frames[1], self.num_frames)
            frames[start:end] = [slot] * (end - start)
        return frames

    def frame_keys(self) -> list[str | None]:
        """The key state that the model was told for each frame. None where no keys make its clause."""
        told = (slot and slot.told_keys for slot in self.frame_slots())
        return [None if keys is None else format_keys(keys) for keys in told]
