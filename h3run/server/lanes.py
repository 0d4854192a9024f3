"""A plan as the studio draws it."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from pydantic import BaseModel

from h3run.record.record import Parent
from h3run.schedule.explain import losses_by_place
from h3run.schedule.grid import FPS
from h3run.schedule.keys import KEYS
from h3run.schedule.plan import LOST_INPUT, Plan, Slot


class Bar(BaseModel):
    key: str
    start: float  # seconds
    end: float


class Words(BaseModel):
    frames: tuple[int, int]
    words: str
    is_lost_input: bool = False


class Lanes(BaseModel):
    """Of a whole video. Where nothing is known of the frames that it keeps, they are empty."""

    frames: int
    kept_frames: int
    passes: int
    pass_frames: int
    slot_starts: list[int]
    joins: list[int]
    bars: list[Bar]
    clauses: list[Words]
    losses: list[Words]
    notes: list[str]


def lanes_of(own: Plan, parent: Parent | None = None) -> Lanes:
    slots = (parent.before(own) if parent else own).shown_slots()
    starts = [made.frames[0] for made in parent.passes] if parent else []
    starts += [planned.frames[0] for planned in own.chain]

    def words(run: Sequence[Slot], text: str, is_lost_input: bool = False) -> Words:
        frames = run[0].frames[0], min(run[-1].frames[1], own.num_frames)
        return Words(frames=frames, words=text, is_lost_input=is_lost_input)

    losses = [words(run, text, loss in LOST_INPUT) for loss, text, run in losses_by_place(own)]
    return Lanes(
        frames=own.num_frames,
        kept_frames=own.kept_frames,
        passes=own.passes,
        pass_frames=own.pass_frames,
        slot_starts=[slot.frames[0] for slot in slots],
        joins=[start for start in starts if start],
        bars=list(told_bars(slots, own.num_frames)),
        clauses=[words(list(run), clause) for clause, run in groupby(slots, lambda slot: slot.clause)],
        losses=sorted(losses, key=lambda loss: (not loss.is_lost_input, loss.frames)),
        notes=own.notes,
    )


def told_bars(slots: Sequence[Slot], frames: int) -> Iterator[Bar]:
    """The keys as the slots have them, so that to plan these again gives the same clauses."""
    held = [slot.pooled or slot.told_keys or "" for slot in slots]
    for key in KEYS:
        start = 0
        for is_down, run in groupby(key in keys for keys in held):
            end = start + len(list(run))
            if is_down:
                first, last = slots[start].frames[0], min(slots[end - 1].frames[1], frames)
                yield Bar(key=key, start=round(first / FPS, 6), end=round(last / FPS, 6))
            start = end
