"""Cues: a shot whose prompt changes, described once."""

import json

import jsonschema
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import CASES, ON_TINY, TINY, latents_hashes, segments, small

import h3run
from h3run.media.frames import first_shown, read_frames
from h3run.model.vaes import Vaes
from h3run.schedule.grid import pass_seed
from h3run.schedule.speech import without_speech

LINE = "He says: <d>[English] We should go. Now!</d>"
CUES = [{"at": 12, "event": LINE, "seed": 3}, {"at": 8, "prompt": "Rain."}]
SHOT = segments((0, 7.5, "W"), (7.5, 20, "J"), prompt="Sun.", seed=7, cues=CUES)


def short(seconds=2, **fields):
    return small(**segments((0, 0.9, "W"), (0.9, seconds, "J")), width=32, steps=1, **fields)


def failing_checks(video):
    return [check for check in h3run.verify(video) if check.status == "fails"]


def test_each_cue_starts_a_pass_with_its_prompt_and_a_takes_seed():
    plan = h3run.plan(SHOT)
    assert [(it.frames, it.prompt, it.seed) for it in plan.chain] == [
        ((0, 124), "Sun.", 7),
        ((124, 192), "Sun.", pass_seed(7, 1)),
        ((192, 288), "Rain.", pass_seed(7, 0, 192)),
        ((288, 411), f"Rain. {LINE}", pass_seed(3, 0, 288)),
        ((411, 480), "Rain.", pass_seed(3, 1, 288)),
    ]
    assert [slot.frames[0] for slot in plan.shown_slots()][1:] == [slot.frames[1] for slot in plan.shown_slots()][:-1]


def test_a_pass_that_is_cut_short_holds_its_last_state():
    plan = h3run.plan(segments((0, 1, "W"), (1, 2, "J"), (2, 3, "S"), cues=[{"at": 2}]))
    assert plan.num_frames == 72 and plan.padding_frames == 0
    assert [slot.keys for slot in plan.slots[10:37]] == ["J"] * 27 and {slot.keys for slot in plan.slots[37:]} == {"S"}


def test_a_cue_at_zero_changes_only_the_first_pass_and_ends_the_padding():
    plan = h3run.plan(segments((0, 2, "W"), prompt="Sun.", seed=4, cues=[{"at": 0, "event": "A bang."}]))
    assert (plan.num_frames, [(it.prompt, it.seed) for it in plan.chain]) == (48, [("Sun. A bang.", 4)])
    timeline = h3run.load_timeline(
        {"preset": "still", "cues": [{"at": 0, "prompt": "A", "seed": 1}]}, prompt="B", seed=2
    )
    assert [(it.prompt, it.seed) for it in h3run.plan(timeline).chain] == [("B", 2)]


def test_held_keys_and_closed_rollovers_reach_across_a_cue():
    held = h3run.plan(segments((0, 1, "W"), (3, 4, "S"), gaps="hold", cues=[{"at": 2}]))
    assert held.frame_keys()[:68] == ["W"] * 68
    overlap = h3run.plan(segments((0, 2.06, "W"), (2, 4, "S"), cues=[{"at": 2}]), strict=True)
    assert overlap.frame_keys() == ["W"] * 48 + ["S"] * 48


def test_written_clauses_keep_their_times_after_a_cue():
    plan = h3run.plan({"clauses": ["one"] * 6 + ["two"] * 6, "cues": [{"at": 0.25}]})
    told = [slot.clause for slot in plan.frame_slots()]
    assert len(told) == 39 and set(told[:16]) == {"one"} and set(told[21:]) == {"two"}
    assert set(plan.clauses_of(0)) == {"one"}


@pytest.mark.parametrize(
    ("prompt", "later"),
    [
        (f"A man stands. {LINE} Rain falls.", "A man stands. Rain falls."),
        (f"A man stands 2.5 m away. {LINE}", "A man stands 2.5 m away."),
        ("A street. He says <d>Hi.</d> and waves. Rain.", "A street. Rain."),
        ('A street. Mr. Li says "<d>Hi</d>". She says: <d>No.</d>\nRain.', "A street.\nRain."),
        ("一条街。他说：<d>[Chinese] 走吧。</d>下雨了。", "一条街。下雨了。"),  # noqa: RUF001
        ("A man in a street says: <d>Hi.</d>", "A man in a street says"),
        ("A street. He says: <d>Hi. Bye.", "A street."),
        ("  No speech.  ", "  No speech.  "),
    ],
)
def test_speech_is_spoken_once(prompt, later):
    assert without_speech(prompt) == later
    chain = h3run.plan({"preset": "still", "duration": 30, "prompt": prompt, "cues": [{"at": 12}]}).chain
    assert [planned.prompt for planned in chain] == [prompt] + [later] * 6


@pytest.mark.parametrize(
    ("cues", "words"),
    [
        ([{"at": 20}], "the cue at 20 s comes too late: the actions end at 20.00 s"),
        ([{"at": 1}, {"at": 1.001}], r"cues\[0\] and cues\[1\] both fall on frame 24"),
        ([{"at": -1}], r"cues\[0\].at"),
        ([{"time": 1}], "did you mean 'at'"),
        ([{"at": 1, "event": " "}], r"cues\[0\].event: is empty"),
        ([{"at": 0, "actions": {"preset": "back"}}], "would replace all"),
        ([{"at": 21, "actions": {"preset": "back"}}], "comes too late"),
    ],
)
def test_mistakes_are_named(cues, words):
    with pytest.raises(h3run.InputError, match=words):
        h3run.plan(SHOT | {"cues": cues})


def test_the_command_takes_cues_as_flags_and_shows_each_pass(cli, tmp_path):
    flags = ["--actions", "0-7.5: W; 7.5-20: J", "--scene-prompt", "Sun.", "--prompt-at", "8: Rain."]
    flags += ["--event-at", f"12s: {LINE}"]
    chain = [(it["frames"], it["prompt"]) for it in cli("plan", *flags, "--json").json["chain"]]
    assert chain == [(list(it.frames), it.prompt) for it in h3run.plan(SHOT).chain]
    shown = cli("plan", *flags, "--plot", "plan.svg").out
    assert "8.00–12.00   [192, 288)  Rain." in shown and "prompt at 8.00 s" in (tmp_path / "plan.svg").read_text()
    for wrong in (["Rain."], ["0:08: Rain."], ["1: A", "--prompt-at", "1.0: B"]):
        refused = cli("plan", "--prompt-at", *wrong)
        assert refused.code == 2 and "--prompt-at" in refused.err
    jsonschema.validate(SHOT, cli("schema").json)


@given(
    st.lists(st.tuples(st.integers(1, 150), st.sampled_from(["W", "J", "S+L", ""])), min_size=2, max_size=6), st.data()
)
def test_the_passes_after_a_cue_are_those_of_a_take_that_is_cut_there(holds, data):
    keys = [state for frames, state in holds for _ in range(frames)]
    cut = data.draw(st.integers(1, len(keys) - 1))
    whole = h3run.plan({"frames": keys, "pooling": "snap", "seed": 5, "cues": [{"at": cut / 24}]})
    take = h3run.plan({"frames": keys[cut:], "pooling": "snap", "seed": 5}, kept_frames=cut)
    assert whole.clauses[-len(take.clauses) :] == take.clauses and whole.num_frames == len(keys)
    assert [(it.frames, it.seed) for it in whole.chain[-take.passes :]] == [(it.frames, it.seed) for it in take.chain]


def test_a_shot_with_cues_verifies_replays_and_is_indexed_with_its_prompts(cli, tmp_path):
    cues = [{"at": 0.5, "prompt": "Rain."}, {"at": 1.25, "event": LINE}]
    (tmp_path / "shots.jsonl").write_text(json.dumps(short(cues=cues, id="a")))
    assert cli("generate", "shots.jsonl", *ON_TINY, "--out", "data", "--overlay", "--save-latents").code == 0
    video = tmp_path / "data/a.mp4"
    assert len(list(read_frames(video))) == 48 and not failing_checks(video)
    assert cli("replay", video, "--out", "again.mp4", "--json").json["identical"]
    row = json.loads(h3run.index(video.parent).path.read_text())
    prompts = [([0, 12], "A man."), ([12, 30], "Rain."), ([30, 48], f"Rain. {LINE}")]
    assert row["prompt"] == "A man." and [(it["frames"], it["prompt"]) for it in row["prompts"]] == prompts

    # The overlay's strip for the prompt changes just where the prompt does.
    strips = [frame[560:600] > 128 for frame in read_frames(video.with_suffix(".overlay.mp4"))]
    assert [frame for frame in range(1, 48) if (strips[frame] != strips[frame - 1]).sum() > 200] == [12, 30]


def test_editing_a_later_cue_reuses_the_passes_before_it(runner, caching, tmp_path):
    runner.generate(short(cues=[{"at": 0.5}, {"at": 1.25, "prompt": "Rain."}]), tmp_path / "a.mp4")
    edited = runner.generate(short(cues=[{"at": 0.5}, {"at": 1.25, "prompt": "Snow."}]), tmp_path / "b.mp4")
    assert [made.reused for made in edited.read_record().result.passes] == [True, True, False]


def test_a_takes_timeline_generates_the_same_passes_and_pictures(runner, tmp_path):
    first = runner.generate(small(width=32, steps=1), tmp_path / "a.mp4")
    take = runner.extend(first, actions="0-0.5: back", prompt="Rain.", seed=9, out=tmp_path / "b.mp4")
    whole = runner.generate(take.read_record().request.timeline, tmp_path / "c.mp4", first_frame=CASES / "wide.png")
    assert latents_hashes(whole) == latents_hashes(first) + latents_hashes(take)
    assert np.array_equal(list(read_frames(whole.video)), list(read_frames(take.video)))
    assert first_shown(whole.video).size == (32, 32)


def test_the_sound_fades_across_a_cue_and_lasts_as_long_as_the_pictures(runner, tmp_path, monkeypatch):
    levels = iter([0.5, -0.5, 0.5])
    monkeypatch.setattr(
        Vaes, "decode_audio", lambda _, latents: np.full((2, 800 * latents.shape[2]), next(levels), "f")
    )
    sound = runner.render(short(cues=[{"at": 0.58}, {"at": 1.21}])).sound[0]
    assert len(sound) == 64_000 and np.abs(np.diff(sound)).max() < 0.001
    assert [sound[round(frame * 32_000 / 24)] for frame in (12, 15, 28, 31)] == [0.5, -0.5, -0.5, 0.5]


def test_an_experiments_arm_may_change_the_cues(cli, tmp_path):
    (tmp_path / "weather.toml").write_text(
        f"""title = "Weather"
        prompt = "Sun."
        first_frame = {json.dumps(str(CASES / "wide.png"))}
        [[arms]]
        name = "sun"
        actions = {{ preset = "forward", duration = 1 }}
        [[arms]]
        name = "rain"
        cues = [{{ at = 0.5, prompt = "Rain." }}]"""
    )
    assert cli("experiment", "weather.toml", "--model", TINY, "--width", 32, "--height", 32, "--steps", 1).code == 0
    [video] = tmp_path.glob("weather-*/rain/seed0.mp4")
    assert h3run.Run("ok", video, None).read_record().prompts == [((0, 12), "Sun."), ((12, 24), "Rain.")]
