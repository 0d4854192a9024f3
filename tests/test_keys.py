from itertools import product

import pytest

import h3run
from h3run.schedule.keys import KEYS, PRESETS, clause_for, keys_by_clause


def keys_of(written):
    return h3run.plan({"slots": [written, None]}).slots[0].pooled


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("w", "W"),
        (" f + j+W ", "W+J+F"),
        ("WJF", "W+J+F"),
        ("w j f i", "W+I+J+F"),
        ("W,J", "W+J"),
        (["j", "W"], "W+J"),
        ("Forward+Pan-Left", "W+J"),
        ("pan left fast", "J+F"),
        (["back", "tilt_up"], "S+K"),
        ("", ""),
        ([], ""),
        ("still", ""),
    ],
)
def test_key_states_as_people_write_them(written, meant):
    assert keys_of(written) == meant


@pytest.mark.parametrize("written", ["walk", "WASD", "all", "Q", "W+", "+", "\u017f", 5, {"W": True}, [None]])
def test_what_is_not_a_key_state_is_refused_with_its_place(written):
    with pytest.raises(h3run.InputError, match=r"slots\[0\]"):
        keys_of(written)


@pytest.mark.parametrize(
    ("written", "hint"),
    [
        ("walk", "'forward'"),
        ("pan-lft", "'pan-left'"),
        ("backward", "'back'"),
        ("turn left", "'pan-left'"),
        ("look up", "'tilt-up'"),
        ("turn right sharply", "'pan-right-fast'"),
        ("pan-left-slow", "'pan-left'"),
        ("left", "'strafe-left' or 'pan-left'"),
        ("none", "'still'"),
        *((written, None) for written in ("jump", "X", "fly left", "crouch", "zoom in")),
    ],
)
def test_a_hint_is_only_what_is_close_or_means_the_same(written, hint):
    for timeline in ({"slots": [written] * 7}, {"preset": written}):
        with pytest.raises(
            h3run.InputError, match=f"'{written}'; did you mean {hint}\\?" if hint else f"'{written}'\\. "
        ):
            h3run.plan(timeline)


def test_an_unknown_field_gets_a_hint_only_if_one_is_close():
    with pytest.raises(h3run.InputError, match=r"'seed'; the fields here are start, end, keys"):
        h3run.plan({"unit": "seconds", "segments": [{"start": 0, "end": 1, "keys": "W", "seed": 1}]})
    for written, meant in (("promt", "prompt"), ("image", "first_frame")):
        with pytest.raises(h3run.InputError, match=f"did you mean '{meant}'"):
            h3run.plan({"preset": "back", written: "a"})


def test_the_512_states_give_the_135_clauses():
    motions = [
        " and ".join(filter(None, parts))
        for parts in product(["", "walks forward", "walks backward"], ["", "strafes left", "strafes right"])
    ]
    pans = ["", *(f"pans {side} {speed}" for side in ("left", "right") for speed in ("slowly", "sharply"))]
    cameras = [" and ".join(filter(None, parts)) for parts in product(pans, ["", "tilts down", "tilts up"])]
    expected = {
        f"the man {motion or 'stands still'}, camera {camera or ('follows him' if motion else 'holds steady')}"
        for motion, camera in product(motions, cameras)
    }
    states = [
        frozenset(key for key, down in zip(KEYS, bits, strict=True) if down) for bits in product((0, 1), repeat=9)
    ]
    assert len(expected) == 135
    assert {clause_for(state) for state in states} == expected == keys_by_clause().keys()


def test_every_preset_points_the_way_that_its_name_says():
    assert {name: h3run.plan({"preset": name}).clauses[0].removeprefix("the man ") for name in PRESETS} == {
        "still": "stands still, camera holds steady",
        "forward": "walks forward, camera follows him",
        "back": "walks backward, camera follows him",
        "strafe-left": "strafes left, camera follows him",
        "strafe-right": "strafes right, camera follows him",
        "tilt-down": "stands still, camera tilts down",
        "tilt-up": "stands still, camera tilts up",
        "pan-left": "stands still, camera pans left slowly",
        "pan-right": "stands still, camera pans right slowly",
        "pan-left-fast": "stands still, camera pans left sharply",
        "pan-right-fast": "stands still, camera pans right sharply",
    }
