"""Continuing, retaking and branching."""

import json
from functools import cache
from itertools import count

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import CASES, EXAMPLES, ON_TINY, last_kept_frame, segments, small
from videos import damage_sound, sound_of, write_foreign, write_hdr

import h3run
from h3run.media.frames import _ToSdr, first_shown, own_frame, read_frames
from h3run.model.vaes import Vaes
from h3run.runner import one_pass

RATE = 32000


def frames_of(video):
    return np.stack(list(read_frames(video)))


def failing_checks(video):
    return [check for check in h3run.verify(video) if check.status == "fails"]


@pytest.fixture
def parent(runner, tmp_path):
    return runner.generate(small(slots=["W"] * 6 + ["J"] * 6, steps=1), tmp_path / "parent.mp4")  # 39 frames


@pytest.fixture
def tones(monkeypatch):
    """Each pass hums another low note, so that a jump between two samples is a click."""
    decode, passes = Vaes.decode_audio, count()

    def humming(self, latents):
        samples, index = decode(self, latents).shape[1], next(passes)
        wave = 0.5 * np.sin(2 * np.pi * (110 + 7 * index) * np.arange(samples) / RATE + 2 * index)
        return np.stack([wave, wave]).astype(np.float32)

    monkeypatch.setattr(Vaes, "decode_audio", humming)


def test_an_extension_keeps_the_start_and_is_as_long_as_its_actions(cli, runner, parent, tmp_path):
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    made = cli("extend", parent.video, "--at", 1, "--actions", "0-0.5: back", "--num-frames", 22, "--overlay", "--json")
    video = tmp_path / made.json[0]["video"]
    assert video.name == "parent-take.mp4" and all(path.read_bytes() == content for path, content in before.items())
    frames, record = frames_of(video), json.loads(video.with_suffix(".run.json").read_text())
    assert len(frames) == 36 and (frames[:24] == frames_of(parent.video)[:24]).all()
    assert record["parent"]["video_sha256"] == parent.read_record().result.video_sha256
    assert (record["request"]["timeline"]["prompt"], record["request"]["timeline"]["steps"]) == ("A man.", 1)
    assert not failing_checks(video) and len(frames_of(video.with_suffix(".overlay.mp4"))) == 36
    assert [stretch.frames for stretch in h3run.evaluate(video).stretches] == [(0, 18), (18, 24), (24, 36)]

    parent.video.unlink()
    assert cli("replay", video, "--json").json["identical"]
    assert (frames_of(tmp_path / "parent-take-replay.mp4") == frames).all()


def test_the_new_frames_follow_the_last_kept_one_without_repeating_it(runner, parent, tmp_path, monkeypatch):
    counting = np.arange(22, dtype=np.uint8)[:, None, None, None] * 10 + np.zeros((32, 64, 3), np.uint8)
    monkeypatch.setattr(Vaes, "decode_video", lambda *_: [counting])
    take = runner.extend(parent, {"slots": ["W"] * 7}, at=0.5)
    assert np.round(frames_of(take.video)[12:].mean((1, 2, 3)) / 10).tolist() == list(range(1, 22))
    start = Image.open(take.video.with_suffix(".first-frame.png"))
    assert np.abs(np.asarray(start, float).mean((0, 1)) - frames_of(parent.video)[11].mean((0, 1))).max() < 2


def test_a_cut_finds_its_frame_on_either_side_of_a_join(runner, tmp_path):
    video = runner.generate(small(**segments((0, 6, "W")), steps=1), tmp_path).video
    frames = frames_of(video)
    for kept in (1, 2, 3, 124, 125, 126, 144):
        assert (last_kept_frame(video, kept / 24) == frames[kept - 1]).all()


@pytest.mark.slow
def test_twenty_retakes_lose_no_more_than_one_and_never_click(runner, tones, tmp_path):
    first = take = runner.generate(small(slots=["W"] * 12, steps=1), tmp_path / "0.mp4")
    for index in range(1, 21):
        take = runner.extend(take, out=tmp_path / f"{index}.mp4", at=1)
    assert (frames_of(take.video)[:24] == frames_of(first.video)[:24]).all()
    assert len(frames_of(take.video)) == 39 and take.read_record().seed == 20
    sound = sound_of(take.video)
    assert np.abs(sound[:RATE] - sound_of(first.video)[:RATE]).max() < 1e-4
    assert np.abs(np.diff(sound[2048 : 39 * RATE // 24 - 2048])).max() < 0.05


def test_going_on_from_the_end_does_not_click_or_fall_silent(runner, tones, tmp_path):
    take = runner.generate(small(steps=1), tmp_path / "0.mp4")
    for index in range(1, 4):
        take = runner.extend(take, {"slots": ["W"] * 7}, tmp_path / f"{index}.mp4")
    sound = sound_of(take.video)[2048 : 85 * RATE // 24 - 2048]
    loudness = np.abs(sound[: len(sound) // 320 * 320]).reshape(-1, 320).max(1)
    assert np.abs(np.diff(sound)).max() < 0.05 and loudness.min() > 0.1
    assert take.read_record().joins == [22, 43, 64] and not failing_checks(take.video)


def test_a_retake_has_the_recorded_keys_and_several_get_a_page(cli, parent, tmp_path):
    runs = cli("extend", "parent.mp4", "--at", 0.5, "--seeds", "1-2", "--scene-prompt", "<b>Rain", "--json").json
    assert [run["video"] for run in runs] == ["parent-take-seed1.mp4", "parent-take-seed2.mp4"]
    keys = h3run.Run("ok", tmp_path / runs[0]["video"], None).read_record().whole_plan().frame_keys()
    assert len(keys) == 39 and keys[:16] == ["W"] * 16 and keys[20:] == ["J"] * 19
    page = (tmp_path / "parent-take.takes.html").read_text()
    assert page.count("<video") == 2 and "&lt;b&gt;Rain" in page

    (tmp_path / "parent-take2.takes.html").write_text("mine")
    assert "is in the way" in cli("extend", "parent.mp4", "--at", 0.5, "--seeds", "1-2").err


@pytest.mark.parametrize("form", [{"rate": 30}, {"rotation": 90}, {"times": np.cumsum([0] + [0.01, 0.056] * 15)[:30]}])
def test_another_tools_video_is_kept_as_a_player_shows_it(cli, tmp_path, form):
    pictures = np.zeros((30, 32, 64, 3), np.uint8) + np.arange(0, 240, 8, dtype=np.uint8)[:, None, None, None]
    pictures[:, :16, :16] = 255
    hum = 0.3 * np.sin(np.arange(44100) * 0.02)
    write_foreign(tmp_path / "theirs.mp4", pictures, sound=hum, **{"rate": 30} | form)
    assert "needs actions" in cli("extend", "theirs.mp4", *ON_TINY).err
    asked = ["extend", "theirs.mp4", "--action-preset", "back", "--num-frames", 22, "--steps", 1, "--at", 0.75]
    assert "needs a prompt" in cli(*asked, *ON_TINY).err
    assert cli(*asked, "--scene-prompt", "A man.", *ON_TINY).code == 0

    video = tmp_path / "theirs-take.mp4"
    frames = frames_of(video)
    assert frames.shape == (39, 32, 64, 3) and (frames[:18, 4:12, 4:12] > 240).all()
    assert np.abs(frames[:18, 24, 48, 0] / 8 - np.arange(18) * 30 / 24).max() < 1.5
    assert 0.2 < np.abs(sound_of(video)[4000:20000]).max() < 0.32
    assert not failing_checks(video)
    assert [stretch.frames for stretch in h3run.evaluate(video).stretches] == [(18, 39)]


def test_a_cut_at_zero_keeps_only_the_first_frame(cli, parent, tmp_path):
    assert cli("extend", "parent.mp4", "--at", 0, "--action-preset", "back", "--num-frames", 22).code == 0
    frames = frames_of(tmp_path / "parent-take.mp4")
    assert len(frames) == 22 and (frames[0] == frames_of(parent.video)[0]).all()


@pytest.mark.parametrize("transfer", ["hlg", "pq"])
def test_a_phones_hdr_video_keeps_its_colours(runner, tmp_path, monkeypatch, transfer):
    monkeypatch.setattr(_ToSdr, "_filter", staticmethod(cache(_ToSdr._filter)))  # each takes a second to build
    colours = np.array([(200, 30, 30), (70, 160, 60), (40, 60, 200), (128, 128, 128)])
    video = write_hdr(tmp_path / "phone.mp4", np.tile(colours.repeat(32, 0), (4, 64, 1, 1)), transfer)
    take = runner.extend(video, small(steps=1, first_frame=None, width=128, height=64))
    for picture in (*frames_of(take.video)[:4], np.asarray(Image.open(take.video.with_suffix(".first-frame.png")))):
        assert np.abs(picture[32, 16::32] - colours).max() <= 5
    assert abs(int(first_shown(video).pixels((64, 32), "gray")[16, 56]) - 128) <= 2  # as `evaluate` reads it


@pytest.mark.parametrize("how", ["damaged", "of an unknown codec"])
def test_sound_that_cannot_be_decoded_is_refused_before_any_denoising(runner, tmp_path, monkeypatch, how):
    hum = 0.3 * np.sin(np.arange(2 * 44100) * 0.02)
    video = write_foreign(tmp_path / "theirs.mkv", np.zeros((48, 32, 64, 3), np.uint8), sound=hum)
    actions = small(steps=1, first_frame=None)
    if how == "damaged":
        damage_sound(video := write_foreign(tmp_path / "theirs.mp4", frames_of(video), sound=hum), from_seconds=1)
        assert runner.extend(video, actions, tmp_path / "early.mp4", at=0.5).status == "ok"
    else:
        video.write_bytes(video.read_bytes().replace(b"A_AAC", b"A_XYZ"))
    monkeypatch.setattr(one_pass, "denoise", lambda *_: pytest.fail("it denoised first"))
    with pytest.raises(h3run.InputError, match=r"the sound of .*theirs.* cannot be decoded"):
        runner.extend(video, actions, at=0.96)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ([], "nothing to take again"),
        (["--at", 9], "ends at 1.62 s"),
        (["--at", -1], "--at must be from 0"),
        (["--at", 1, "--duration", 2], "--duration needs actions"),
        (["--at", 1, "--out", "parent.mp4", "--overwrite"], "would replace parent.mp4"),
    ],
)
def test_mistakes_are_named(cli, parent, flags, words):
    refused = cli("extend", "parent.mp4", *flags)
    assert refused.code == 2 and words in refused.err


@given(
    st.integers(1, 400),
    st.lists(st.tuples(st.integers(1, 90), st.sampled_from(["W", "J", ""])), min_size=1, max_size=5),
)
def test_after_any_cut_the_slots_tile_just_the_new_frames(kept, holds):
    ends = np.cumsum([frames for frames, _ in holds]).tolist()
    spans = [(end - frames, end, keys) for end, (frames, keys) in zip(ends, holds, strict=True)]
    plan = h3run.plan(segments(*spans, unit="frames"), kept_frames=kept)
    assert plan.num_frames == kept + ends[-1] and plan.padding_frames == 0
    assert [slot is not None for slot in plan.frame_slots()] == [False] * kept + [True] * ends[-1]
    assert [frame for index in range(plan.passes) for frame in range(*plan.new_frames(index))] == list(
        range(kept, plan.num_frames)
    )
    for start, end, keys in spans:
        assert set(plan.frame_keys()[kept + start + 8 : kept + max(end - 8, 0)]) <= {keys}


def test_on_mini_an_extension_that_turns_the_other_way_is_followed(tmp_path):
    runner = h3run.Runner("mini", "cpu")
    first = runner.generate(EXAMPLES / "preset.json", tmp_path, preset="pan-left")
    result = h3run.evaluate(runner.extend(first, at=2.5, preset="pan-right", duration=2.5).video)
    assert [(stretch.frames, stretch.verdict) for stretch in result.stretches] == [
        ((0, 60), "pass"),
        ((60, 120), "pass"),
    ]


def test_any_frame_can_be_the_last_that_is_kept_though_every_one_is_a_scene_cut(runner, tmp_path):
    timeline = small(
        preset="forward", num_frames=39, last_frame=CASES / "end-tall.png", first_frame=CASES / "end-tall.png"
    )
    video = runner.generate(timeline, tmp_path).video
    assert np.array_equal([own_frame(video, number).pixels() for number in range(39)], list(read_frames(video)))
