"""Asked against passed, on scenes with depth. `pytest tests/test_verdicts.py -n0 -s` prints the tables."""

import re
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from scenes import Scene, write_video
from support import ROOT, segments

import h3run
from h3run.media.frames import read_frames
from h3run.schedule.keys import PRESETS, clause_for
from h3run.verdicts.criteria import Criteria
from h3run.verdicts.judge import judge
from h3run.verdicts.measure import measure
from h3run.verdicts.passes import judge_pass

FRAMES = 28
ACTIONS = [*(keys.replace("+", "") for keys in PRESETS.values()), "WJ", "WD", "SL"]
SCENES = {
    "open": Scene(11, view=70),
    "dim, with keys drawn on": Scene(12, view=58, distance=3, contrast=12, has_clouds=False, has_keys_drawn=True),
}
REAL_VIDEOS = ROOT.parent / "shared/real-videos"  # other projects' work, which this one may not carry
CLIPS = [
    ("street-pan-left", 0, 33, "J"),
    ("river-strafe-left", 0, 33, "A"),
    ("square-back", 0, 33, "S"),
    ("field-strafe-right", 0, 33, "D"),
    ("canyon-combined", 0, 32, "WD"),
    ("canyon-combined", 32, 64, "WA"),
    ("canyon-combined", 64, 92, "WL"),
    ("canyon-combined", 92, 126, "WJ"),
]
MIRRORED, REVERSED = str.maketrans("ADJL", "DALJ"), str.maketrans("WSADJL", "SWDALJ")


def check_table(folder, clips):
    """Each clip is its name, its frames and its keys."""
    right, wrong = [], []
    for name, frames, keys in clips:
        measured, passed = measure(write_video(folder / "v.mp4", frames), len(frames)), []
        for asked in dict.fromkeys([*ACTIONS, keys]):
            [stretch] = judge([clause_for(frozenset(asked))] * len(frames), measured, Criteria()).stretches
            has_passed = stretch.verdict == "pass"
            (right if asked == keys else wrong).append(has_passed)
            passed += [asked or "still"] * has_passed
        print(f"{name:44} {keys or 'still':5} passes as: {' '.join(passed)}")
    print(f"right keys: {sum(right)} of {len(right)} pass; wrong keys: {sum(wrong)} of {len(wrong)}")
    assert np.mean(right) >= 0.9 and np.mean(wrong) <= 0.03


@pytest.mark.slow
def test_third_person_scenes(tmp_path):
    check_table(tmp_path, ((name, it.frames([keys] * FRAMES), keys) for name, it in SCENES.items() for keys in ACTIONS))


@pytest.mark.skipif(not REAL_VIDEOS.is_dir(), reason="needs other world models' videos")
@pytest.mark.slow
def test_other_world_models_videos_mirrored_and_reversed(tmp_path):
    def forms():
        for name, start, end, keys in CLIPS:
            frames = np.stack(list(read_frames(REAL_VIDEOS / f"{name}.mp4"))[start:end])
            yield name, frames, keys
            yield f"{name}, mirrored", frames[:, :, ::-1], keys.translate(MIRRORED)
            yield f"{name}, reversed", frames[::-1], keys.translate(REVERSED)

    check_table(tmp_path, forms())


@cache
def filmed(*parts):
    return SCENES["open"].frames([keys for keys, frames in parts for _ in range(frames)])


@pytest.mark.parametrize(
    ("parts", "words"),
    [
        ((("J", 32), ("", 16)), "does not"),
        ((("W", 18), ("", 14), ("W", 16)), "does not"),
        ((("J", 32), ("L", 16)), "goes the other way"),
        ((("", 16), ("W", 32)), "does not"),
        ((("W", 28), ("WJ", 20)), "also pans left"),
    ],
)
@pytest.mark.slow
def test_what_was_asked_must_happen_throughout_and_alone(tmp_path, parts, words):
    keys = max(parts, key=lambda part: part[1])[0]
    [stretch] = h3run.evaluate(write_video(tmp_path / "v.mp4", filmed(*parts)), segments((0, 2, keys))).stretches
    assert stretch.verdict == "fail" and words in stretch.findings[-1].reason


@pytest.mark.parametrize("after", ["another scene", "later in the same"])
def test_a_hard_cut_fails_and_is_placed(tmp_path, after):
    frames = filmed(("J", 32), ("", 16))
    later = frames[24:32] if after == "later in the same" else Scene(13).frames(["J"] * 8)
    video = write_video(tmp_path / "v.mp4", np.concatenate([frames[:14], later]))
    result = h3run.evaluate(video, {"preset": "pan-left"})
    assert (result.verdict, result.cuts) == ("fail", [14])


def test_the_turn_is_in_degrees_and_the_travel_has_a_heading(tmp_path):
    video = write_video(tmp_path / "v.mp4", filmed(("JF", 26), ("WD", 26)))
    turning, walking = h3run.evaluate(video, segments((0, 26, "JF"), (26, 52, "WD"), unit="frames")).stretches
    assert turning.motion.pan_left == pytest.approx(36, rel=0.2) and turning.verdict == walking.verdict == "pass"
    assert walking.motion.heading == pytest.approx(-45, abs=10) and abs(walking.motion.pan_left) < 1


def test_a_pass_is_judged_in_memory_and_the_nearer_miss_scores_higher():
    frames = filmed(("J", 32), ("", 16))[:20]
    verdicts, scores = zip(
        *(judge_pass(frames, [clause_for(frozenset(keys))] * 20) for keys in ("J", "JK", "L")), strict=True
    )
    assert verdicts == ("pass", "fail", "fail") and scores[0] > scores[1] > scores[2]
    assert judge_pass(frames[:1], [None]) == ("undecidable", 0)


PRESSES = [("W", 12), ("L", 12), ("A", 8), ("K", 12), ("JF", 12), ("", 12)]


@cache
def played(lag, *parts):
    """Measurements of a small scene that answers late, and eases in and out."""
    scene = replace(SCENES["open"], size=(256, 144), lag=lag, easing=(1,) * 5)
    frames = scene.frames([keys for keys, frames in parts for _ in range(frames)])
    return measure(frames, len(frames))


def judged(measured, *parts):
    return judge([clause_for(frozenset(keys)) for keys, frames in parts for _ in range(frames)], measured, Criteria())


@pytest.mark.parametrize("lag", [0, 6])
@pytest.mark.slow
def test_short_presses_are_judged_after_the_lag_and_each_reversed_one_fails(lag):
    measured = played(lag, *PRESSES, ("", 8))
    stretches, found = judged(measured, *PRESSES, ("", 8))
    assert found == pytest.approx(lag + 2, abs=1) and {it.verdict for it in stretches} == {"pass"}
    for index, opposite in enumerate(["S", "J", "D", "I", "LF"]):
        asked = [*PRESSES[:index], (opposite, PRESSES[index][1]), *PRESSES[index + 1 :], ("", 8)]
        stretches = judged(measured, *asked).stretches
        assert [it.verdict for it in stretches] == ["fail" if at == index else "pass" for at in range(len(PRESSES))]


@pytest.mark.parametrize(
    ("asked", "expected"),
    [
        (["J", "JFA", "JFD"], ["pass", "pass", "pass"]),
        (["J", "JFD", "JFA"], ["pass", "fail", "fail"]),
        (["JA", "JFA", "JFD"], ["undecidable"] * 3),
    ],
)
def test_a_strafe_is_told_from_the_orbit_that_a_plain_pan_shows(asked, expected):
    measured = played(0, ("J", 16), ("JFA", 16), ("JFD", 16))
    assert [it.verdict for it in judged(measured, *((keys, 16) for keys in asked)).stretches] == expected


def test_findings_say_what_happened_with_units():
    parts = ("LF", 12), ("A", 8), ("KS", 12), ("J", 12), ("", 20)
    stretches = judged(played(0, *PRESSES, ("", 8)), ("", 12), *parts).stretches
    reasons = " | ".join(finding.reason for it in stretches for finding in it.findings if finding.verdict == "fail")
    assert re.fullmatch(
        r"from 0\.\d\d s the camera moves forward at \d\d% of the scenery's distance a second \| "
        r"the camera pans right at [\d.]+°/s, but a sharp pan is at least 16\.0°/s \| "
        r"the camera does not move back, or too little to count \| "
        r"the camera pans left at [\d.]+°/s, but a slow pan is at most 29\.2°/s",
        reasons,
    )


def test_a_pass_is_measured_in_a_long_video_as_it_is_alone():
    frames = filmed(("J", 32), ("", 16))[:16]
    np.testing.assert_array_equal(measure(frames, 16, joins=[7]).camera[7:], measure(frames[6:], 10).camera[1:])
