import random
from itertools import accumulate, combinations, groupby, pairwise

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from support import segments

from h3run import plan
from h3run.schedule.grid import slot_start
from h3run.schedule.snap import Change, place_changes

STATES = st.sampled_from(["W", "S", "A", "W+J", "L+F", "K", ""])
POOLINGS = st.sampled_from(["snap", "max"])


def recordings(most_frames, longest_run=40):
    runs = st.lists(st.tuples(STATES | st.none(), st.integers(1, longest_run)), min_size=1, max_size=15)
    return runs.map(lambda runs: [keys for keys, frames in runs for _ in range(frames)][:most_frames])


def distinct(states):
    return [state for state, _ in groupby(states)]


@given(recordings(600), POOLINGS, st.sampled_from([24, 30, 59.94, 12]))
def test_slots_tile_the_frames(frames, pooling, fps):
    planned = plan({"frames": frames, "pooling": pooling, "fps": fps})
    shown = planned.shown_slots()
    assert shown[0].frames[0] == 0 and shown[-1].frames[1] >= planned.num_frames
    assert all(before.frames[1] == after.frames[0] for before, after in pairwise(shown))
    assert len(planned.slots) == 37 * planned.passes
    for slot in planned.slots:
        assert slot.frames[0] == 123 * slot.pass_index + slot_start(slot.slot)
        assert len(slot.raw) == slot.frames[1] - slot.frames[0]


@given(recordings(124))
def test_max_is_the_union_of_a_slots_frames(frames):
    for slot in plan({"frames": frames}).slots:
        down = {key for keys in frames[slice(*slot.frames)] if keys for key in keys.split("+")}
        assert set(slot.pooled) - {"+"} == down


@given(st.lists(st.tuples(STATES, st.floats(0.001, 1.5)), min_size=1, max_size=12))
def test_snap_keeps_every_state_in_order_and_invents_none(presses):
    times = list(accumulate((seconds for _, seconds in presses), initial=0))
    spans = [(start, end, keys) for (start, end), (keys, _) in zip(pairwise(times), presses, strict=True)]
    slots = plan(segments(*spans)).shown_slots()
    assume(not any(slot.dropped for slot in slots))
    told = distinct(slot.pooled for slot in slots)
    asked = [keys for keys, _ in presses]
    # Rollover may carry a key over a brief press of the other hand; nothing else may add or drop a state.
    assume(all(seconds > 0.101 for _, seconds in presses) or not any({"W+J", "L+F", "K"} & {keys} for keys in asked))
    assert told in (distinct(asked), distinct([*asked, ""]))


@given(st.lists(st.integers(0, 38), min_size=1, max_size=6).map(sorted))
def test_snap_moves_least_and_ties_go_earlier(changes):
    boundaries = [slot_start(slot) for slot in range(1, 12)]
    options = []
    for chosen in combinations(range(len(boundaries)), len(changes)):
        moves = [abs(boundaries[index] - change) for index, change in zip(chosen, changes, strict=True)]
        if max(moves) <= 8:
            options.append((sum(moves), list(chosen)))
    assert place_changes(list(map(Change, changes, range(6))), [*boundaries, 39]) == min(options, default=(0, None))[1]


@given(recordings(124), POOLINGS, st.sampled_from(["still", "hold"]))
def test_a_passs_slots_fed_back_give_the_same_clauses(frames, pooling, gaps):
    planned = plan({"frames": frames, "pooling": pooling, "gaps": gaps})
    for field in ("pooled", "keys"):
        assert plan({"slots": [getattr(slot, field) for slot in planned.slots]}).clauses == planned.clauses


@given(recordings(400, longest_run=3), st.sampled_from([25, 30, 60, 144]))
def test_no_press_is_dropped_at_another_frame_rate(frames, fps):
    planned = plan({"frames": frames, "fps": fps})
    for index, keys in enumerate(frames):
        nearby = [
            slot.pooled for slot in planned.slots if slot.frames[0] - 1.5 <= index * 24 / fps < slot.frames[1] + 1
        ]
        assert set(keys or "") - {"+"} <= set("".join(nearby))


def typing(keys):
    slip = st.floats(0.02, 0.08) | st.floats(-0.08, -0.02)
    return st.lists(st.tuples(st.sampled_from(keys), st.floats(0.35, 1.5), slip), min_size=2, max_size=12)


@given(typing("WASD") | typing("IJKL"))
def test_typing_with_gaps_and_overlaps_gives_no_stop(presses):
    spans, start = [], 0
    for key, seconds, slip in presses:
        spans.append((start, start + seconds, key))
        start += seconds + slip
    told = distinct(slot.keys for slot in plan(segments(*spans)).shown_slots())
    meant = distinct(key for key, _, _ in presses)
    assert told in (meant, [*meant, ""])


@pytest.mark.parametrize("seed", range(10))
def test_ten_minutes_of_brisk_play_keep_nearly_every_press_and_name_the_rest(seed):
    draw, spans = random.Random(seed), []
    for keys in ("WASD", "IJKL"):  # each hand presses twice a second
        start, key = 0, keys[0]
        while start < 598:
            key = draw.choice(keys.replace(key, ""))
            spans.append((start, end := start + draw.uniform(0.05, 0.6), key))
            start = end + draw.uniform(0, 0.35)
    slots = plan(segments(*spans)).shown_slots()
    for key in "WASDIJKL":
        asked = sum(keys == key for _, _, keys in spans)
        told = sum(is_down for is_down, _ in groupby(key in slot.pooled for slot in slots))
        assert asked * 0.99 <= told <= asked
    for start, end, key in spans:
        near = slots[max(0, int(start * 24 / 123 * 36) - 5) : int(end * 24 / 123 * 36) + 6]
        assert any(key in slot.pooled or key in (slot.dropped or ()) for slot in near)
