"""A plan in plain words."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from operator import itemgetter

from h3run.schedule import grid
from h3run.schedule.keys import OPPOSED, cancelled_keys, parse_keys
from h3run.schedule.plan import Loss, Plan, PlannedPass, Slot

_EXAMPLES_OF_A_LOSS = 4
_ONLY_AT_A_CHANGE = {"shift", "rollover"}


def fold(slots: Sequence[Slot]) -> list[list[Slot]]:
    """Runs of neighbouring slots that tell the same story."""

    def story(slot: Slot) -> object:
        mixed = slot.raw if {"order", "duration"} & set(slot.losses) else slot.dropped
        return slot.clause, slot.pooled, slot.source, set(slot.losses) - _ONLY_AT_A_CHANGE, mixed

    return [list(run) for _, run in groupby(slots, key=story)]


def new_prompts(plan: Plan) -> list[PlannedPass]:
    """The first pass, and each whose prompt is not that of the one before."""
    return [next(run) for _, run in groupby(plan.chain, lambda planned: planned.prompt)]


def slot_names(plan: Plan, slots: Sequence[Slot]) -> str:
    """`3`, `3–9`, or with the pass in a chained video, `0:30–1:4`."""
    first, last = (
        f"{slot.pass_index}:{slot.slot}" if plan.passes > 1 else str(slot.slot) for slot in (slots[0], slots[-1])
    )
    return first if first == last else f"{first}–{last}"


def asked(slot: Slot, by_frame: bool = False) -> str:
    """What the timeline has for a slot."""
    if slot.pooled is None:
        return "(as written)"
    uneven = slot.raw and set(slot.raw) != {slot.pooled}
    if slot.raw and uneven and (by_frame or {"order", "duration"} & set(slot.losses)):
        return ",".join(keys or "-" for keys in slot.raw)
    if slot.source == "gap":
        return "(idle)"
    keys = slot.pooled or "stop"
    return f"{keys} (held)" if slot.source == "held" else keys


def told(slot: Slot) -> str:
    """What is left for the model."""
    if slot.pooled == slot.keys:
        return slot.keys or "-"
    return f"{slot.pooled} → {slot.keys or 'nothing'}"


def describe_losses(plan: Plan, every: bool = False) -> list[str]:
    """For each kind of loss: where it happens, and what to change."""
    lines = []
    found = list(losses_by_place(plan))
    for loss, (_, advice) in _WORDS.items():
        runs = [(words, run) for kind, words, run in found if kind == loss]
        for words, run in runs if every else runs[:_EXAMPLES_OF_A_LOSS]:
            place = (
                f"{'slots' if len(run) > 1 else 'slot'} {slot_names(plan, run)} at {run[0].frames[0] / grid.FPS:.2f} s"
            )
            lines.append(f"{loss}: {place}: {words}.")
        if not every and len(runs) > _EXAMPLES_OF_A_LOSS:
            lines.append(f"{loss}: and {len(runs) - _EXAMPLES_OF_A_LOSS} more; `h3run plan --slots` lists them.")
        if runs:
            lines.append(f"  {advice}")
            if loss == "shift" and plan.passes == 1:  # in slots, a timeline is never chained
                lines[-1] += ' To choose the slot yourself, use "unit": "slots".'
    return lines


def losses_by_place(plan: Plan) -> Iterator[tuple[Loss, str, list[Slot]]]:
    """Each loss in words, with the neighbouring slots that have it."""
    slots = plan.shown_slots()
    for loss, (describe, _) in _WORDS.items():
        described = [(loss in slot.losses and describe(slot), slot) for slot in slots]
        for words, run in groupby(described, key=itemgetter(0)):
            if words:
                yield loss, words, [slot for _, slot in run]


def describe_lost_input(slot: Slot) -> str:
    if slot.lost_input == ["dropped"]:
        return _dropped(slot)
    return f"{slot.pooled} reaches the model as {slot.clause!r}"


def _dropped(slot: Slot) -> str:
    states = dict.fromkeys(keys or "a pause" for keys in slot.dropped or [])
    return f"there is no slot left for {' or '.join(states)}"


def _conflict(slot: Slot) -> str:
    cancelled = cancelled_keys(parse_keys(slot.pooled or ""))
    pairs = ", ".join(" and ".join(pair) for pair in OPPOSED if pair[0] in cancelled)
    return f"{pairs} cancel, so the model is told {slot.clause!r}"


def _order(slot: Slot) -> str:
    states = [keys for keys, _ in groupby(slot.raw or []) if keys]
    return f"{' then '.join(states) if len(states) > 1 else 'presses within one frame'} became {slot.pooled} at once"


def _duration(slot: Slot) -> str:
    frames = [parse_keys(keys) for keys in slot.raw or []]
    down = {key: sum(key in frame for frame in frames) for key in (slot.pooled or "").split("+")}
    brief = [f"{key} is down for {count} of {len(frames)} frames" for key, count in down.items() if count < len(frames)]
    return f"{', '.join(brief) or 'a key is down for part of a frame'}, but counts for the whole slot"


def _shift(slot: Slot) -> str:
    frames = slot.shift_frames or 0
    amount = f"{abs(frames)} {'frames' if abs(frames) > 1 else 'frame'} {'later' if frames > 0 else 'earlier'}"
    return f"the change to {slot.pooled or 'no keys'} comes {amount} than asked"


def _rollover(slot: Slot) -> str:
    seconds = slot.rollover_seconds or 0
    return f"{'a gap' if seconds > 0 else 'an overlap'} of {abs(seconds) * 1000:.0f} ms between two presses was closed"


_WORDS: dict[Loss, tuple[Callable[[Slot], str], str]] = {
    "conflict": (_conflict, 'Keep opposing keys from overlapping. If they only share a slot, set "pooling": "snap".'),
    "dropped": (_dropped, "A second has about seven slots. Change each hand's keys less often than that."),
    "order": (
        _order,
        'Set "pooling": "snap" to give each state a slot of its own, or move the change to a slot\'s start.',
    ),
    "duration": (_duration, 'Press and release on slot boundaries, or set "pooling": "snap".'),
    "ignored": (
        lambda slot: "F does nothing without a pan",
        "F makes J or L sharp; it does not speed up anything else.",
    ),
    "rollover": (_rollover, 'To keep a pause, add a segment with "keys": "". To keep an overlap, make it over 0.1 s.'),
    "shift": (_shift, "Keys can change only where a slot starts: `h3run plan --slots` lists those times."),
}
