from itertools import groupby

import pytest
from support import segments

from h3run import InputError, plan
from h3run.schedule.explain import describe_losses


def runs(timeline):
    """Each state that the model is told, with its first frame."""
    return [(keys, next(slots).frames[0]) for keys, slots in groupby(plan(timeline).shown_slots(), lambda s: s.keys)]


def test_forward_then_back_in_one_slot_is_lost_under_max():
    timeline = {"frames": ["W"] * 3 + ["S"] * 121}
    assert plan(timeline).model_dump(mode="json")["slots"][1] == {
        "slot": 1,
        "pass": 0,
        "frames": [1, 5],
        "raw": ["W", "W", "S", "S"],
        "pooled": "W+S",
        "keys": "",
        "source": "input",
        "clause": "the man stands still, camera holds steady",
        "losses": ["conflict", "duration", "order"],
    }
    with pytest.raises(InputError, match=r"slot 1 .*conflict and order"):
        plan(timeline, strict=True)
    assert runs(timeline | {"pooling": "snap"}) == [("W", 0), ("S", 1)]


def test_overlapping_segments_add_up_and_snap_reports_each_shift():
    timeline = segments((0, 2, "W"), (2, 5, "S"), (1, 3, "pan-left-fast"))
    assert runs(timeline) == [("W", 0), ("W+J+F", 22), ("S+J+F", 47), ("S", 73)]
    assert {s.slot: s.shift_frames for s in plan(timeline, strict=True).slots if s.losses} == {7: -2, 14: -1, 22: 1}
    assert ("J+F", 47) in runs(timeline | {"pooling": "max"})


def test_f_without_a_pan_is_reported():
    slots = plan({"slots": ["W+F", "J+L+F"]}).slots
    assert [(slot.keys, slot.losses) for slot in slots] == [("W", ["ignored"]), ("", ["conflict", "ignored"])]


def test_raw_is_there_only_for_frames_and_times():
    def has_raw(timeline):
        return "raw" in plan(timeline).model_dump()["slots"][0]

    assert has_raw({"frames": ["W"]}) and has_raw(segments((0, 1, "W")))
    assert not any(map(has_raw, [{"preset": "back"}, {"slots": ["W", "W"]}, segments((0, 1, "W"), unit="slots")]))


def test_hold_fills_only_between_inputs_and_never_a_stop():
    timeline = segments((2, 4, "W"), (6, 7, ""), (9, 10, "A"), unit="slots", gaps="hold")
    assert [(slot.keys, slot.source) for slot in plan(timeline).slots[:11]] == [
        *[("", "gap")] * 2,
        *[("W", "input")] * 2,
        *[("W", "held")] * 2,
        ("", "input"),
        *[("", "held")] * 2,
        ("A", "input"),
        ("", "gap"),
    ]
    assert [s.keys for s in plan({"slots": [None, "W", None, "", None, "A", None], "gaps": "hold"}).slots] == [
        *["", "W", "W", "", "", "A", "A"]
    ]


@pytest.mark.parametrize("pooling", ["snap", "max"])
@pytest.mark.parametrize("gaps", ["still", "hold"])
@pytest.mark.parametrize("actions", [{"frames": ["W"] * 51}, segments((0, 2.125, "W"))])
def test_the_last_key_is_up_in_the_padding(actions, gaps, pooling):
    timeline = actions | {"gaps": gaps, "pooling": pooling}
    assert runs(timeline) == [("W", 0), ("", 51)]
    assert plan(timeline).padding_frames == 73 and "padding" in plan(timeline).notes[0]


def test_five_seconds_reach_the_end_but_120_frames_do_not():
    assert runs(segments((0, 5, "W"))) == [("W", 0)]
    assert runs(segments((0, 120, "W"), unit="frames")) == [("W", 0), ("", 120)]


def test_a_stop_that_overlaps_keys_names_both_segments():
    with pytest.raises(InputError, match=r"segments\[2\] is an explicit stop, but segments\[0\] presses W"):
        plan(segments((0, 4, "W"), (1, 2, "J"), (3, 3.5, "")))


@pytest.mark.parametrize(("end", "frames"), [(5.17, 124), (5.172, 125), (10, 240), (3600, 86400)])
def test_the_video_is_as_long_as_was_asked(end, frames):
    assert plan(segments((0, end, "W"))).num_frames == plan({"preset": "forward", "duration": end}).num_frames == frames


@pytest.mark.parametrize("pooling", ["snap", "max"])
def test_a_press_shorter_than_a_frame_gets_the_frame_that_it_lies_in(pooling):
    planned = plan(segments((1.01, 1.02, "A"), pooling=pooling))
    assert [keys for slot in planned.slots for keys in slot.raw].index("A") == 24
    assert [slot.keys for slot in planned.slots].count("A") == 1


def test_the_briefest_last_press_still_gets_a_frame():
    for timeline in (
        {"fps": 960, "frames": ["W"] * 4960 + ["J"]},
        segments((0, 124 / 24, "W"), (124 / 24, 5.168, "J")),
    ):
        assert (plan(timeline).num_frames, plan(timeline).shown_slots()[-1].keys) == (125, "J")


def test_another_frame_rate_drops_no_press_and_keeps_switches_clean():
    recording = {"fps": 60, "frames": ["W"] * 61 + ["A"] + ["S"] * 58}
    frames = [keys for slot in plan(recording).slots for keys in slot.raw]
    assert frames[:48] == ["W"] * 24 + ["A"] + ["S"] * 23
    assert [keys for keys, _ in runs(recording | {"pooling": "snap"})] == ["W", "A", "S", ""]


@pytest.mark.parametrize("second_start", [1.92, 2.08])
def test_rollover_closes_a_gap_or_an_overlap_and_says_so(second_start):
    timeline = segments((0, 2, "W"), (second_start, 5, "S"))
    assert [keys for keys, _ in runs(timeline)] == ["W", "S"]
    [reported] = [slot for slot in plan(timeline).slots if "rollover" in slot.losses]
    assert (reported.keys, reported.rollover_seconds) == ("S", round(second_start - 2, 3))


@pytest.mark.parametrize(
    ("spans", "states"),
    [
        ([(0, 2, "W"), (2.2, 5, "S")], ["W", "", "S"]),  # too far apart
        ([(0, 2, "W"), (1.92, 5, "J")], ["W", "W+J", "J"]),  # the other hand
        ([(0, 2, "W"), (2, 2.08, ""), (2.08, 5, "S")], ["W", "", "S"]),  # a stop that was meant
        ([(0, 2, "W+J"), (2.08, 5, "S")], ["W+J", "S"]),  # one segment lets go together
    ],
)
def test_rollover_leaves_alone_what_was_meant(spans, states):
    assert [keys for keys, _ in runs(segments(*spans))] == states


def test_what_a_crowd_of_changes_loses_is_reported_and_an_error_only_if_strict():
    taps = [(frame, frame + 1, "WA"[frame % 2]) for frame in range(60, 72)]
    crowded = segments((0, 20, "S"), *taps, unit="frames")
    slots = plan(crowded).slots
    kept = [keys for keys, _ in groupby(slot.keys for slot in slots) if keys in ("W", "A")]
    dropped = [keys for slot in slots for keys in slot.dropped or []]
    assert len(kept) >= 5 and set(dropped) == {"W", "A"} and len(dropped) <= 6
    assert all(("dropped" in slot.losses) == bool(slot.dropped) for slot in slots)
    assert slots[:10] == plan(segments((0, 20, "S"), unit="frames")).slots[:10]
    with pytest.raises(InputError, match=r"strict: .*\(dropped\), where there is no slot left for [WA]"):
        plan(crowded, strict=True)


def test_two_hands_share_boundaries_and_lose_no_press():
    walking = [(start / 5, (start + 1) / 5, "WD"[start % 2]) for start in range(25)]
    looking = [(start / 5 + 0.09, (start + 1) / 5 + 0.09, "JK"[start % 2]) for start in range(24)]
    slots = plan(segments(*walking, *looking), strict=True).slots
    for hand, presses in ((set("WD"), walking), (set("JK"), looking)):
        told = [keys for keys, _ in groupby("".join(hand & set(slot.keys)) for slot in slots) if keys]
        assert told == [keys for _, _, keys in presses]


def test_an_hour_of_keys_that_change_every_millisecond_is_refused():
    with pytest.raises(InputError, match="the keys change 3,599,999 times, and the limit is 500,000"):
        plan({"fps": 1000, "frames": ["W", "S"] * 1_800_000})


def test_only_a_single_pass_is_advised_to_count_in_slots_and_a_long_one_is_noted():
    def advice(seconds):
        return " ".join(describe_losses(plan(segments((0, 2.05, "W"), (2.05, seconds, "S")))))

    assert '"slots"' in advice(5) and "shift" in advice(20) and '"slots"' not in advice(20)
    assert "one pass of 481 frames" in plan(segments((0, 142, "W"), unit="slots")).notes[0]
    assert not plan({"preset": "back"}).notes


@pytest.mark.parametrize(
    ("timeline", "words"),
    [
        ({"frames": ["W"] * 123, "num_frames": 124}, "123 frames.*107 or 124"),
        ({"frames": ["W"] * 125, "num_frames": 124}, "125 frames.*124 or 141"),
        ({"slots": ["W"] * 36, "num_frames": 124}, "36 entries.*needs 37"),
        ({"slots": ["W"] * 36}, "36 entries.*32 or 37"),
        ({"clauses": ["a clause"] * 6}, "6 entries.*2 or 7"),
        (segments((0, 10, "W"), num_frames=124), "240 frames.*226 or 243"),
        (segments((0, 38, "W"), unit="slots", num_frames=124), "slot 38.*141"),
        ({"preset": "forward", "num_frames": 120}, "107 or 124"),
        ({"preset": "forward", "num_frames": 1382}, "limited to 481"),
        ({"slots": ["W"] * 407}, "limited to 142 slots"),
        (segments((0, 1e300, "W"), unit="slots"), "limited to 142 slots"),
        (segments((0, 3601, "W")), "an hour"),
        (segments((0, 1e308, "W"), unit="frames", fps=1e-3), "an hour"),
    ],
)
def test_a_length_that_does_not_fit_is_refused_not_cut(timeline, words):
    with pytest.raises(InputError, match=words):
        plan(timeline)


def test_lengths_of_one_pass():
    assert plan(segments((0, 3, "W"), unit="slots")).num_frames == 124
    assert plan(segments((0, 38, "W"), unit="slots")).num_frames == 141
    assert plan({"slots": ["W", "S"]}).num_frames == 5
    assert (plan({"clauses": []}).num_frames, plan({"clauses": []}).clauses) == (124, [])
    assert plan({"frames": ["W"] * 155, "fps": 30, "num_frames": 124}).padding_frames == 0


@pytest.mark.parametrize("pooling", ["snap", "max"])
def test_a_chain_keeps_a_turn_in_its_last_frame(pooling):
    planned = plan({"frames": ["W"] * 123 + ["A"] * 116 + ["J"], "pooling": pooling})
    assert (planned.passes, planned.num_frames, len(planned.clauses)) == (2, 240, 74)
    assert "J" in planned.shown_slots()[-1].keys and planned.slots[-1].keys == "J"
    join = planned.slots[37]
    assert (join.slot, join.pass_index, join.frames, join.clause) == (0, 1, (123, 124), planned.slots[36].clause)


def test_the_plan_says_when_a_slightly_earlier_end_saves_a_pass():
    assert "Ending at 10.29 s (frame 247) would save one pass." in plan(segments((0, 10.5, "W"))).notes
    assert plan(segments((0, 10.29, "W"))).passes == 2
    assert not any("save" in note for note in plan(segments((0, 13, "W"))).notes)
