"""The evaluator on videos whose motion is known."""

import json
from functools import cache
from itertools import pairwise

import av
import cv2
import numpy as np
import pytest
from pages import RIGHTMOST
from scenes import write_video
from support import ON_MINI, segments, small, write_json
from videos import write_foreign

import h3run
from h3run.experiment.definition import load_definition
from h3run.media.frames import read_frames
from h3run.schedule.grid import slot_start

FRAMES, SWITCH = 73, 34
two_sizes = pytest.mark.parametrize("size", [(128, 96), (832, 480)])

# How the scene's content moves in a frame: right and down in picture widths, and growth.
RIGHT, DOWN, GROW, STILL = (
    np.diag([0.006, 0.006, 0.005])[0],
    np.diag([0.006, 0.006, 0.005])[1],
    np.array([0, 0, 0.005]),
    np.zeros(3),
)


@cache
def scenery():
    noise = cv2.GaussianBlur(np.random.default_rng(0).normal(size=(256, 256, 3)), (0, 0), 2)
    return (128 + 50 * noise / noise.std()).clip(0, 255).astype(np.uint8)


def film(path, size, first, second=None, switch=SWITCH, scene=None, length=FRAMES):
    moves = [first if frame < switch or second is None else second for frame in range(length)]
    frames = []
    for right, down, growth in np.cumsum(moves, 0):
        step = 128 / size[0] * np.exp(-growth)
        centre = np.array([128 - 128 * right, 128 - 128 * down])
        warp = np.c_[np.eye(2) * step, centre - step * np.array(size) / 2]
        image = scenery() if scene is None else scene
        frames.append(
            cv2.warpAffine(
                image, warp, size, flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP, borderMode=cv2.BORDER_REFLECT
            )
        )
    return write_video(path / "v.mp4", np.stack(frames))


def two_parts(first, second):
    return segments((0, SWITCH, first), (SWITCH, FRAMES, second), unit="frames", num_frames=FRAMES)


def verdicts(video, timeline):
    result = h3run.evaluate(video, timeline)
    return result.verdict, [stretch.verdict for stretch in result.stretches]


@pytest.mark.parametrize(("keys", "move"), [("JL", RIGHT), ("KI", DOWN), ("WS", GROW), ("AD", RIGHT)])
def test_the_right_motion_passes_and_the_reversed_fails(tmp_path, keys, move):
    video = film(tmp_path, (128, 96), move, -move)
    assert verdicts(video, two_parts(*keys)) == ("pass", ["pass", "pass"])
    assert verdicts(video, two_parts(*keys[::-1])) == ("fail", ["fail", "fail"])


@pytest.mark.parametrize(
    ("late", "lag", "expected"), [(4, 4, ["pass", "pass"]), (14, None, ["pass", "fail"]), (-14, None, ["fail", "pass"])]
)
def test_a_late_switch_is_a_lag_only_up_to_a_limit(cli, tmp_path, late, lag, expected):
    video, timeline = film(tmp_path, (128, 96), RIGHT, -RIGHT, SWITCH + late), two_parts("J", "L")
    result = cli("evaluate", video, "--timeline", write_json(tmp_path / "t.json", timeline), "--json").json
    assert (result["lag_frames"], [it["verdict"] for it in result["stretches"]]) == (lag, expected)


@two_sizes
def test_a_frozen_video_fails_unless_it_was_told_to_hold_steady(tmp_path, size):
    assert verdicts(film(tmp_path, size, STILL), two_parts("J", "")) == ("fail", ["fail", "pass"])
    assert verdicts(film(tmp_path, size, RIGHT), two_parts("J", "")) == ("fail", ["pass", "fail"])


@two_sizes
@pytest.mark.parametrize("slope", [0, 0.5])
def test_a_featureless_scene_is_undecidable(tmp_path, size, slope):
    wall = np.broadcast_to((60 + slope * np.arange(256))[None, :, None], (256, 256, 3)).astype(np.uint8)
    video = film(tmp_path, size, RIGHT, scene=wall)
    assert verdicts(video, two_parts("J", "")) == ("undecidable", ["undecidable"] * 2)


@two_sizes
def test_flow_is_summed_in_the_videos_pixels_and_a_pan_left_is_positive(tmp_path, size):
    first, second = h3run.evaluate(film(tmp_path, size, RIGHT, -RIGHT), two_parts("J", "L")).stretches
    expected = 0.006 * size[0] * np.array([SWITCH - 1, SWITCH - FRAMES])
    assert [first.horizontal_flow, second.horizontal_flow] == pytest.approx(expected, rel=0.1)


def test_on_a_flat_wall_it_judges_what_shows_and_says_so(tmp_path):
    video = film(tmp_path, (128, 96), GROW, GROW + RIGHT)
    [walking], [panning, both] = (it.findings for it in h3run.evaluate(video, two_parts("W", "W+J")).stretches)
    assert (walking.verdict, panning.verdict, both.verdict) == ("pass",) * 3 and "travel" in walking.proxy
    assert "a pan and a strafe look alike" in panning.reason
    assert verdicts(video, two_parts("W", "W+D+J"))[1] == ["pass", "undecidable"]
    assert verdicts(video, two_parts("W", "J"))[1] == ["pass", "fail"]


def test_a_pause_at_a_join_is_reported(tmp_path):
    shifts = np.cumsum([0.3 if frame == 124 else 1 for frame in range(150)])
    frames = [
        cv2.warpAffine(scenery(), np.array([[1, 0, shift - 128], [0, 1, 0]]), (128, 96)) for shift in shifts * 0.8
    ]
    result = h3run.evaluate(write_video(tmp_path / "v.mp4", np.stack(frames)), {"preset": "pan-left"})
    [pause] = result.pauses
    assert (result.verdict, result.cuts, pause.frame) == ("pass", [], 124) and pause.share == pytest.approx(
        0.3, abs=0.1
    )


@pytest.mark.parametrize(
    "form",
    [{"rotation": 90}, {"rotation": 180}, {"rate": 16}, {"times": np.r_[np.arange(48) / 48, 1 + np.arange(25) / 12]}],
)
def test_another_tools_video_is_judged_as_a_player_shows_it(tmp_path, form):
    switch = 48 if "times" in form else 16 if "rate" in form else 24
    frames = np.stack(list(read_frames(film(tmp_path, (128, 96), RIGHT, DOWN, switch))))
    video = write_foreign(tmp_path / "theirs.mp4", frames, **form)
    assert verdicts(video, segments((0, 1, "J"), (1, 6, "K"))) == ("pass", ["pass", "pass"])


def test_a_video_of_any_length_is_judged_as_far_as_it_goes(tmp_path):
    video = film(tmp_path, (128, 96), RIGHT)
    for timeline in ({"preset": "pan-left"}, segments((0, 3, "J")), segments((0, 9, "J"))):
        result = h3run.evaluate(video, timeline)
        assert (result.verdict, result.frames) == ("pass", FRAMES)
    assert "Only the first 3.04 s are judged" in result.notes[0]
    assert h3run.evaluate(video, segments((0, 4, "J"), (4, 9, "W"))).verdict == "undecidable"


def taps(start, end, keys="WK"):
    """Each is one slot long, which is too short to judge."""
    edges = [frame for frame in map(slot_start, range(23)) if start <= frame <= end]
    return [(*frames, keys[index % 2]) for index, frames in enumerate(pairwise(edges))]


@pytest.mark.parametrize(
    ("move", "spans", "verdict", "judged_frames", "note"),
    [
        (RIGHT, [(0, 22, "A"), *taps(22, FRAMES)], "undecidable", 22, "30% of the frames could be judged"),
        (RIGHT, [(0, 39, "A"), *taps(39, FRAMES)], "pass", 39, None),
        (RIGHT, [(0, 22, "D"), *taps(22, FRAMES)], "fail", 22, None),
        (STILL, [(0, 56, ""), *taps(56, FRAMES)], "undecidable", 56, "0% of the frames with keys down could"),
        (STILL, [(0, FRAMES, "")], "pass", FRAMES, None),
    ],
)
def test_a_pass_needs_half_judged_of_all_frames_and_of_those_with_keys_down(
    cli, tmp_path, move, spans, verdict, judged_frames, note
):
    timeline = write_json(tmp_path / "t.json", segments(*spans, unit="frames", num_frames=FRAMES))
    asked = "evaluate", film(tmp_path, (128, 96), move), "--timeline", timeline
    result = cli(*asked, "--json").json
    assert (result["verdict"], result["judged"]) == (verdict, judged_frames / FRAMES)
    assert [it[: len(note)] for it in result["notes"]] == ([note] if note else [])
    assert f"judged: {100 * judged_frames // FRAMES}% of the frames" in cli(*asked).out


def test_a_clause_of_ones_own_counts_as_an_action_that_was_not_judged(tmp_path):
    clauses = h3run.plan({"preset": "still", "num_frames": FRAMES}).clauses
    result = h3run.evaluate(film(tmp_path, (128, 96), STILL), {"clauses": [*clauses[:-6], *["the man jumps"] * 6]})
    assert result.verdict == "undecidable" and result.judged > 0.5


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("lost-turn", {"inside-slot": "undecidable", "at-boundary": "pass"}),
        ("one-slot", {"still": "pass", "changed": "undecidable"}),
    ],
)
@pytest.mark.filterwarnings("ignore:some input is lost")
def test_an_experiment_on_one_slot_does_not_pass_a_video_that_ignores_it(tmp_path, name, expected):
    move, (_, definition) = GROW if name == "lost-turn" else STILL, load_definition(name)
    video = film(tmp_path, (128, 96), move, -move, switch=53, length=124)
    arms = [arm for arm in definition.arms if arm.name in expected]
    assert {arm.name: h3run.evaluate(video, arm.actions, definition.criteria).verdict for arm in arms} == expected


def test_a_freeze_at_the_end_of_a_short_video_is_not_taken_for_the_padding(tmp_path):
    frames = np.stack(list(read_frames(film(tmp_path, (128, 96), RIGHT, STILL, 18))))[:28]
    assert verdicts(write_video(tmp_path / "short.mp4", frames), segments((0, 28, "J"), unit="frames")) == (
        "fail",
        ["fail"],
    )


def test_many_videos_get_one_table_and_one_page(cli, tmp_path):
    for name, move in (("left", RIGHT), ("<right>", -RIGHT)):
        film(tmp_path, (128, 96), move).rename(tmp_path / f"{name}.mp4")
    flags = ["--action-preset", "pan-left", "--report", "all.html"]
    result = cli("evaluate", "left.mp4", "gone.mp4", "<right>.mp4", *flags, "--json")
    assert result.code == 2 and [it.get("verdict") for it in json.loads(result.out)] == ["pass", None, "fail"]
    assert "videos: done" in result.err
    page = (tmp_path / "all.html").read_text()
    assert page.count("<video") == 2 and "&lt;right&gt;.mp4" in page and "pans or moves right" in page
    assert "is in the way" in cli("evaluate", "left.mp4", *flags[:2], "--report", "left.mp4").err


@pytest.mark.slow
@pytest.mark.usefixtures("no_measuring")
def test_videos_of_one_name_are_told_apart_and_one_that_cannot_play_stops_no_other(cli, browser, tmp_path, monkeypatch):
    from playwright.sync_api import expect

    monkeypatch.setattr("h3run.reports.report._MOST_EMBEDDED_BYTES", 0)
    names = [f"{folder}/seed0.mp4" for folder in ("gone", "codec", "codec-and-sound", "right" * 12)]
    frames = np.stack([scenery()[:32, :32]] * 24)
    for name in names:
        (tmp_path / name).parent.mkdir()
        with av.open(str(tmp_path / name), "w") as file:
            stream = file.add_stream("mpeg4" if "codec" in name else "libx264", rate=24, width=32, height=32)
            if "sound" in name:
                sound = file.add_stream("aac", rate=8000, layout="mono")
                silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000), np.float32), format="fltp", layout="mono")
                silence.sample_rate, silence.pts = 8000, 0
                file.mux([*sound.encode(silence), *sound.encode()])
            for frame in [*(av.VideoFrame.from_ndarray(it, format="rgb24") for it in frames), None]:
                file.mux(stream.encode(frame))
    assert cli("evaluate", *names, "--action-preset", "pan-left", "--report", "all.html").code == 0
    (tmp_path / names[0]).unlink()

    with browser.new_page(viewport={"width": 390, "height": 800}) as page:
        page.goto((tmp_path / "all.html").as_uri())
        expect(page.locator("#summary .name")).to_have_text(names)
        expect(page.locator("h3")).to_contain_text(names)
        expect(page.locator(".unplayable a")).to_have_text(names[:3])
        assert page.evaluate(RIGHTMOST) <= 390
        page.click("#play")
        page.wait_for_function("scrub.value > 2")


def test_the_command_takes_any_video_with_a_timeline(cli, tmp_path):
    video = film(tmp_path, (128, 96), RIGHT)
    assert "--timeline" in cli("evaluate", video).err
    result = cli("evaluate", video, "--timeline", write_json(tmp_path / "t.json", two_parts("J", "L")), "--json").json
    assert (result["verdict"], result["blame"]) == ("fail", None)
    assert [item["standing"] for item in result["evidence"]] == ["cleared", "not checked", "not checked"]
    assert "cannot be read as a video" in cli("evaluate", "t.json", "--timeline", "t.json").err


@pytest.mark.filterwarnings("ignore:some input is lost")
@pytest.mark.parametrize(
    ("keys", "options", "blame"),
    [
        (["J", "J+L"] + ["J"] * 10, {"patch": "unrouted"}, "input"),
        (["J"] * 12, {"patch": "unrouted"}, "mechanism"),
        (["J"] * 12, {}, "model"),
    ],
)
def test_blame_goes_to_the_input_then_the_mechanism_then_the_model(tmp_path, monkeypatch, keys, options, blame):
    frozen = np.stack([scenery()[:96, :128]] * 39)
    monkeypatch.setattr("h3run.model.vaes.Vaes.decode_video", lambda *_: [frozen])
    run = h3run.Runner("mini", "cpu", **options).generate(small(slots=keys, width=128, height=96), tmp_path)
    result = h3run.evaluate(run.video)
    assert (result.verdict, result.blame) == ("fail", blame)


def test_the_overlay_lights_the_current_keys_and_leaves_the_original_clean(cli, tmp_path):
    write_json(tmp_path / "t.json", small(slots=["W"] * 3 + ["L"] * 4, width=128, height=96))
    assert cli("generate", "t.json", *ON_MINI, "--overlay").code == 0
    assert "fails" not in cli("verify", "generated.mp4").out
    frames = list(read_frames(tmp_path / "generated.overlay.mp4"))
    panel = np.stack(frames)[:, -96:]
    w_is_lit, l_is_lit = (panel[:, y, x, 2] > 200 for x, y in ((44, 14), (212, 44)))
    assert w_is_lit.tolist() == [True] * 9 + [False] * 13 and (l_is_lit == ~w_is_lit).all()
