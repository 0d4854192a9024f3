"""A shot that is made step by step, and short passes."""

import gc
import runpy
import sys
from threading import Event

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from hypothesis import given, settings
from hypothesis import strategies as st
from support import CASES, EXAMPLES, TINY, latents_hashes, run_process, segments, small

import h3run
from h3run.runner.episode import _actions
from h3run.schedule.editing import cue_at, segments_from
from h3run.schedule.planner import plan_from

SCENE = {
    "first_frame": CASES / "wide.png",
    "prompt": "A man. He says <d>Hi.</d>",
    "width": 32,
    "height": 32,
    "steps": 1,
}
HOLDS = st.lists(st.tuples(st.integers(1, 30), st.sampled_from(["W", "J", "S+L", ""])), min_size=1, max_size=3)


def as_array(holds):
    return np.array([[key in keys for key in "WASDIJKLF"] for frames, keys in holds for _ in range(frames)])


@settings(max_examples=60)
@given(st.integers(1, 400), st.sampled_from([22, 39, 124]))
def test_short_passes_tile_the_video_and_it_has_no_padding(frames, pass_frames):
    planned = h3run.plan(segments((0, frames, "W"), unit="frames", pass_frames=pass_frames))
    assert planned.frame_keys() == ["W"] * frames and planned.passes == max(1, -(-(frames - 1) // (pass_frames - 1)))
    assert all(it.pass_frames == pass_frames >= it.shown.stop for it in planned.chain)
    assert [frame for it in planned.chain for frame in range(*it.frames)] == [*range(frames)]


@pytest.mark.parametrize("fields", [{"pass_frames": 23}, {"pass_frames": 141}, {"pass_frames": 22, "num_frames": 39}])
def test_a_pass_length_that_cannot_be_is_refused(fields):
    with pytest.raises(h3run.InputError, match="pass_frames"):
        h3run.plan({"preset": "forward", **fields})


@settings(max_examples=60)
@given(st.lists(HOLDS, min_size=2, max_size=4), st.sampled_from([22, None]))
def test_a_step_is_planned_alone_as_among_the_others(steps, pass_frames):
    def passes(own_segments, cues, kept):
        timeline = h3run.Timeline(unit="seconds", segments=own_segments, cues=cues, pass_frames=pass_frames)
        planned = plan_from(timeline, kept)
        return [(it.frames, it.seed, planned.clauses_of(index)) for index, it in enumerate(planned.chain)]

    alone, all_segments, cues, frames = [], [], [], 0
    for holds in steps:
        own = segments_from(_actions(as_array(holds), None), frames)
        alone += passes(own, [cue_at(frames)], frames)
        all_segments, cues, frames = all_segments + own, [*cues, cue_at(frames)], frames + len(as_array(holds))
    assert alone == passes(all_segments, cues, 0) and alone[-1][0][1] == frames


def test_an_episode_is_an_ordinary_video_whose_timeline_makes_it_again(cli, runner, tmp_path):
    shot = runner.start(**SCENE, seed=3, pass_frames=22)
    seen = [shot.step("W+J", seconds=0.5)]
    undone = shot.step("S", 0.25, prompt="Snow.")
    shot.undo()
    (cancel := Event()).set()
    with pytest.raises(h3run.Cancelled):
        shot.step("A", cancel=cancel)
    seen += [shot.step(as_array([(1, "L")])[0], event="A door slams."), shot.step(undone.actions, prompt="Rain.")]
    seen.append(shot.step([], 0.25))
    assert [(len(it.frames), len(it.actions)) for it in seen] == [(12, 12), (24, 24), (6, 6), (6, 6)]
    assert all(abs(it.sound.shape[1] - len(it.frames) * 32000 / 24) <= 1 for it in seen)

    run, whole = shot.save(tmp_path / "episode.mp4"), runner.render(shot.timeline)
    prompts = [SCENE["prompt"], "A man. A door slams.", "A man.", "Rain.", "Rain."]
    assert [made.prompt for made in run.read_record().result.passes] == prompts
    assert latents_hashes(run) == [made.latents_sha256 for made in whole.record.result.passes]
    assert np.array_equal(np.concatenate([it.frames for it in seen]), whole.frames)
    assert whole.actions.tolist() == as_array([(12, "WJ"), (24, "L"), (6, "S"), (6, "")]).tolist()
    assert cli("verify", run.video).code == 0 and cli("replay", run.video, "--json").json["identical"]
    assert shot.save(run.video).status == "skipped"

    folder = shot._folder
    assert len(list(folder.glob("*.safetensors"))) == 5
    del shot
    gc.collect()
    assert not folder.exists()


@pytest.mark.parametrize(
    ("misuse", "words"),
    [
        (lambda shot: shot.undo(), "no step to undo"),
        (lambda shot: shot.save("v.mp4"), "no step yet"),
        (lambda shot: shot.step("walk"), "unknown key"),
        (lambda shot: shot.step(np.ones(8, bool)), "nine booleans"),
        (lambda shot: shot.step("W", 0), "seconds"),
        (lambda shot: shot.step(np.ones((5, 9), bool), 1), "has 5 frames"),
        (lambda shot: shot.step("W", prompt=" "), "is empty"),
    ],
)
def test_a_bad_step_is_refused(runner, misuse, words):
    with pytest.raises(h3run.InputError, match=words):
        misuse(runner.start(**SCENE))


def test_a_step_that_the_timeline_could_not_hold_is_refused_and_the_rest_can_be_saved(runner, monkeypatch, tmp_path):
    monkeypatch.setattr("h3run.limits.SEGMENTS", 2)
    (shot := runner.start(**SCENE, pass_frames=22)).step("W", 0.25)
    with pytest.raises(h3run.InputError, match="2 key states"):
        shot.step(as_array([(6, "W"), (6, "J")]))
    assert shot.save(tmp_path).read_record().plan.num_frames == 6


def test_a_video_in_memory_is_judged_and_extended_and_its_actions_are_input(runner, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    video = runner.render(small(slots=["W", "W", "J+F", "", "S+D", "K", "K"]))
    clauses = video.record.clauses
    assert h3run.plan({"frames": video.actions, "num_frames": 22}).clauses == clauses
    assert (
        h3run.plan(video.actions).clauses[:7]
        == h3run.plan(h3run.load_timeline(small(), actions=video.actions)).clauses[:7]
        == clauses
    )
    assert [it.keys for it in h3run.evaluate(video).stretches] == ["W", "J+F", "", "S+D", "K"]
    take = runner.extend(video, video.actions[:4], at=0.5, pass_frames=22)
    assert take.video.resolve() == tmp_path / "generated-take.mp4" and take.read_record().plan.num_frames == 16
    assert "fails" not in {check.status for check in h3run.verify(take.video)}
    with pytest.raises(h3run.InputError, match="not ndarray"):
        h3run.evaluate(video.frames)


def test_the_environment_passes_gymnasiums_checks(tmp_path):
    with gymnasium.make("h3run:World-v0", model=TINY, device="cpu", seconds=0.25, pass_frames=22, **SCENE) as world:
        with pytest.warns(UserWarning, match="input is lost"):  # random keys oppose each other
            check_env(world.unwrapped, skip_close_check=True)
        world.reset(seed=5)
        observation, reward, *_, info = world.step(np.eye(9, dtype=np.int8)[0])
        record = world.unwrapped.episode.save(tmp_path).read_record()
    assert (reward, record.seed, record.whole_plan().frame_keys()) == (0, 5, ["W"] * 6)
    assert np.array_equal(observation, info["frames"][-1])


@pytest.mark.parametrize(
    "imports", ["gymnasium, h3run", "h3run; assert 'gymnasium' not in sys.modules; import gymnasium"]
)
def test_the_environment_is_registered_whichever_is_imported_first(imports):
    assert run_process([sys.executable, "-c", f"import sys, {imports}; gymnasium.spec('World-v0')"]).code == 0


def test_the_example_agent_brings_a_light_to_the_middle(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    agent = runpy.run_path(str(EXAMPLES / "agent.py"))
    start, end = (np.abs(agent["light_at"](it)).max() for it in (np.array(agent["shot"].first_frame), agent["frame"]))
    assert start > 0.25 and end <= 0.06 and (tmp_path / "agent.mp4").exists()
