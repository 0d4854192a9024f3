import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from support import (
    CASES,
    EXAMPLES,
    ON_TINY,
    TORCHRUN,
    latents_hashes,
    names_in,
    run_process,
    segments,
    small,
    write_json,
)

import h3run
from h3run.media.frames import read_frames
from h3run.model import hardware
from h3run.model.model import Model
from h3run.model.vaes import Vaes
from h3run.outputs.naming import timeline_names, video_paths
from h3run.runner import chain
from h3run.schedule.grid import pass_seed

av = pytest.importorskip("av")


@pytest.fixture
def no_loading(monkeypatch):
    monkeypatch.setattr(Model, "load", lambda *_: pytest.fail("the weights were loaded"))


def test_upstreams_command_line_carries_over(cli, tmp_path):
    flags = ["--first-frame", CASES / "tall.png", "--scene-prompt", "A man.", "--num-frames", 22, "--steps", 2]
    result = cli("generate", *flags, "--seed", 5, "--cfg-scale", 2, *ON_TINY, "--width", 64, "--height", 32)
    assert (result.code, result.out) == (0, "generated.mp4\n") and "the crop removes" in result.err
    assert names_in(tmp_path) == ["generated.first-frame.png", "generated.mp4", "generated.run.json"]
    record = json.loads((tmp_path / "generated.run.json").read_text())
    assert (record["format"], record["seed"], record["request"]["timeline"]["preset"]) == (3, 5, "forward")
    assert [branch["branch"] for branch in record["routing"]] == ["positive", "negative"]
    assert record["build"]["upstream_commit"].startswith("f0c7be2") and record["build"]["pinned"] is False
    assert record["result"]["seconds"].keys() >= {"load", "encode_text", "denoise", "decode"}
    assert Image.open(tmp_path / "generated.first-frame.png").size == (64, 32)


@pytest.mark.parametrize(
    ("fields", "flags", "words"),
    [
        ({"prompt": None}, [], "--scene-prompt"),
        ({"first_frame": "gone.png"}, [], "gone.png does not exist"),
        ({"slots": ["W", "W"]}, [], "fewer than 22 frames"),
        ({"clauses": ["go"] * 7}, [], "clauses are too short"),
        ({"slots": ["W+S"] * 7}, ["--strict"], "conflict"),
        ({"width": 2048, "height": 2048}, [], "limit of 2,088,960 pixels"),
        ({"width": 1920, "height": 1088, "slots": ["W"] * 142}, [], "video rows"),
        ({}, ["--seeds", "3-1"], "rising range"),
        ({}, ["--seeds", "0-99999999999"], "limited to"),
        ({}, ["--model", "nowhere"], "not a folder"),
        ({}, ["--checkpoint", "nowhere"], "not a file"),
        ({}, ["--patch", "nowhere"], "single_egress, unrouted"),
        ({}, ["--profile", "turbo"], "exact, fp8, int8, fast"),
        ({}, ["--device", "cuda:99"], "no cuda:99"),
        ({}, ["--resident-blocks", 4], "from 0 to this model's 3"),
        ({}, ["--out", "a.avi"], "writes MP4"),
        ({}, ["--out", "good.json/under/a.mp4"], "cannot write to"),
    ],
)
def test_bad_input_anywhere_in_a_batch_exits_2_before_loading(cli, tmp_path, no_loading, fields, flags, words):
    paths = [write_json(tmp_path / "good.json", small()), write_json(tmp_path / "t.json", small(**fields))]
    result = cli("generate", *paths, *ON_TINY, *flags)
    assert (result.code, result.out) == (2, "") and words in result.err and "Traceback" not in result.err
    assert names_in(tmp_path) == ["good.json", "t.json"]


def test_losses_are_shown_before_anything_loads(cli):
    result = cli("generate", EXAMPLES / "frames.json", *ON_TINY, "--width", 64, "--height", 32, "--steps", 1)
    assert result.err.index("W and S cancel") < result.err.index("load model")


def test_python_warns_of_lost_input_or_with_strict_refuses_it(runner, tmp_path):
    with pytest.warns(UserWarning, match="W and S cancel"):
        runner.generate(small(slots=["W+S"] * 7), tmp_path)
    with pytest.raises(h3run.InputError, match="strict"):
        runner.generate(small(slots=["W+S"] * 7), tmp_path, strict=True)


def test_an_existing_video_is_kept_unless_told(cli, tmp_path):
    path, video = write_json(tmp_path / "t.json", small()), tmp_path / "generated.mp4"
    cli("generate", path, *ON_TINY, "--save-latents", "--overlay")
    first = video.read_bytes()
    assert cli("generate", path, *ON_TINY, "--json").json[0]["status"] == "skipped"
    refused = cli("generate", path, *ON_TINY, "--seed", 1, "--checkpoint", "none")
    assert refused.code == 2 and "differs in: seed, checkpoint" in refused.err and video.read_bytes() == first

    assert cli("generate", path, *ON_TINY, "--seed", 1, "--overwrite").code == 0 and video.read_bytes() != first
    assert names_in(tmp_path) == ["generated.first-frame.png", "generated.mp4", "generated.run.json", "t.json"]
    video.write_bytes(b"somebody else's")
    assert cli("generate", path, *ON_TINY, "--seed", 1).code == 2


def test_latents_that_outlived_their_video_are_not_removed_unasked(runner, tmp_path):
    runner.generate(small(), tmp_path / "v.mp4", save_latents=True).video.unlink()
    with pytest.raises(h3run.InputError, match=r"v\.latents\.safetensors is left from an earlier video"):
        runner.generate(small(seed=1), tmp_path / "v.mp4")
    assert (tmp_path / "v.latents.safetensors").exists()


def test_a_job_too_large_for_the_memory_fails_alone(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "free_ram_bytes", lambda: 2**30 + 50 * 10**6)
    large = write_json(tmp_path / "large.json", small(preset="back", width=1344, height=768))
    result = cli("generate", write_json(tmp_path / "a.json", small()), large, *ON_TINY, "--json")
    first, second = json.loads(result.out)
    assert (first["status"], second["status"]) == ("ok", "failed") and "too little RAM" in second["error"]


@pytest.mark.parametrize(
    ("timelines", "seeds", "out", "expected"),
    [
        (["a.json"], [], None, ["generated.mp4"]),
        (["a.json"], [3], "out", ["out/a-seed3.mp4"]),
        (["a.json"], [0, 7], None, ["a-seed0.mp4", "a-seed7.mp4"]),
        (["a.v1.json", "a.v2.json"], [], None, ["a.v1.mp4", "a.v2.mp4"]),
        (["x/a.json", "y/A.json", "b.json"], [], "out", ["out/x-a.mp4", "out/y-A.mp4", "out/b.mp4"]),
        (["a.json", "b.json"], [], "v.mp4", ["v-a.mp4", "v-b.mp4"]),
        ([None], [1, 2], "v.mp4", ["v-seed1.mp4", "v-seed2.mp4"]),
    ],
)
def test_names_do_not_collide(timelines, seeds, out, expected):
    names = timeline_names([name and Path(name) for name in timelines])
    assert video_paths(names, seeds, out) == list(map(Path, expected))


def test_the_same_timeline_twice_is_refused():
    with pytest.raises(h3run.InputError, match="each timeline once"):
        timeline_names([Path("a.json"), Path("a.json")])


def test_a_b_a_gives_the_same_a_twice_on_one_load(tmp_path):
    loads = []
    fresh = h3run.Runner(ON_TINY[1], "cpu", progress=lambda stage, done, _: loads.append((stage, done)))
    a, b = small(slots=["W+J", "S"] * 3 + ["W"]), small(slots=["S", "W+J"] * 3 + ["W"], prompt="A cat.", steps=3)
    runs = [fresh.generate(timeline, tmp_path / f"{name}.mp4") for name, timeline in (("a", a), ("b", b), ("c", a))]
    assert latents_hashes(runs[0]) == latents_hashes(runs[2]) != latents_hashes(runs[1])
    assert loads.count(("load model", 0)) == 1


def test_a_cpu_run_does_not_depend_on_or_change_the_callers_threads(runner, tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    before, hashes = torch.get_num_threads(), []
    for threads in (1, 3, before):
        torch.set_num_threads(threads)
        hashes.append(latents_hashes(runner.generate(small(), tmp_path, overwrite=True)))
        assert torch.get_num_threads() == threads
    assert hashes[0] == hashes[1] == hashes[2]


def test_one_failure_leaves_its_record_and_the_rest_go_on(cli, tmp_path):
    paths = [write_json(tmp_path / "a.json", small(cfg_scale=1e39)), write_json(tmp_path / "b.json", small())]
    result = cli("generate", *paths, *ON_TINY, "--out", "out", "--json")
    assert result.code == 1 and "2 runs: 1 made, 0 already finished, 1 failed" in result.err
    assert [run["status"] for run in json.loads(result.out)] == ["failed", "ok"]
    assert names_in(tmp_path / "out") == ["a.run.json", "b.first-frame.png", "b.mp4", "b.run.json"]
    failure = json.loads((tmp_path / "out/a.run.json").read_text())["result"]
    assert failure["status"] == "failed" and "not finite" in failure["error"] and failure["video_sha256"] is None

    write_json(paths[0], small())
    assert [run["status"] for run in cli("generate", *paths, *ON_TINY, "--out", "out", "--json").json] == [
        "ok",
        "skipped",
    ]


def test_a_batch_encodes_eight_timelines_texts_at_once_with_the_results_of_single_runs(cli, runner, tmp_path):
    timelines = [small(prompt=f"Man {index}.", steps=1, cfg_scale=1 + index % 2) for index in range(10)]
    timelines[3]["slots"] = ["A+L", "S+J"] * 3 + ["D"]
    paths = [write_json(tmp_path / f"{index}.json", timeline) for index, timeline in enumerate(timelines)]
    assert cli("generate", *paths[:2], *ON_TINY, "--seeds", "0-1", "--out", "batch").code == 0

    result = cli("generate", *paths, *ON_TINY, "--seeds", "0-1", "--out", "batch")
    assert result.err.count("encode text: done") == 1 and result.err.count(": made") == 16
    for index in (3, 9):
        alone = runner.generate(paths[index], tmp_path / f"alone-{index}.mp4", seed=1)
        record = json.loads((tmp_path / f"batch/{index}-seed1.run.json").read_text())
        assert [made["latents_sha256"] for made in record["result"]["passes"]] == latents_hashes(alone)


@pytest.mark.slow
def test_two_processes_share_a_batch_with_the_results_of_one(cli, tmp_path):
    paths = [write_json(tmp_path / "a.json", small()), write_json(tmp_path / "bad.json", small(cfg_scale=1e39))]
    request = ["generate", *paths, *ON_TINY, "--seeds", "0-2", "--json"]
    launcher = [*TORCHRUN, "--nproc-per-node", 2, "-m", "h3run"]
    shared = run_process([*launcher, *request, "--out", tmp_path / "two"])
    alone = cli(*request, "--out", tmp_path / "one")

    assert shared.code == alone.code == 1
    assert "[0] denoise" in shared.err and "[1] denoise" in shared.err and shared.err.count(": made") == 3
    assert json.loads(shared.out) == json.loads(alone.out.replace("/one/", "/two/"))
    for seed in range(3):
        one, two = (json.loads((tmp_path / name / f"a-seed{seed}.run.json").read_text()) for name in ("one", "two"))
        assert one["result"]["passes"] == two["result"]["passes"]


LONG = small(**segments((0, 6, "W"), (6, 11, "J")), steps=1)


def test_a_chain_ends_with_its_timeline_and_each_pass_starts_from_the_last_frame(runner, tmp_path, monkeypatch):
    decoded, started_from = [], []
    decode, make_pass = Vaes.decode_video, chain.make_pass

    def flat_greys(*arguments):
        """Frame f of pass p is the grey of its place in the video, so a dropped or doubled frame shows."""
        frames = np.concatenate(list(decode(*arguments)))
        frames[:] = (4 * (123 * len(decoded) + np.arange(124)) % 256)[:, None, None, None]
        decoded.append(frames)
        return np.array_split(frames, 8)

    monkeypatch.setattr(Vaes, "decode_video", flat_greys)
    monkeypatch.setattr(
        chain, "make_pass", lambda model, **it: started_from.append(it["request"].image) or make_pass(model, **it)
    )
    run = runner.generate(LONG, tmp_path / "long.mp4", save_latents=True)

    greys = np.array([frame.mean() for frame in read_frames(run.video)])
    assert len(greys) == 264 and np.abs(greys - 4 * np.arange(264) % 256).max() < 2
    assert all(np.array_equal(started_from[index + 1], decoded[index][-1]) for index in (0, 1))
    with av.open(str(run.video)) as file:
        assert [float(stream.duration * stream.time_base) for stream in file.streams] == pytest.approx(
            [11, 11], abs=1e-3
        )

    record = run.read_record()
    assert len(record.mask_sha256) == 3 and [branch.pass_index for branch in record.routing] == [0, 1, 2]
    assert [made.seed for made in record.result.passes] == [pass_seed(0, index) for index in range(3)]
    assert [made.frames for made in record.result.passes] == [(0, 124), (124, 247), (247, 264)]
    assert load_file(tmp_path / "long.latents.safetensors")["video"].shape == (1, 24, 111, 2, 4)
    assert "fails" not in {check.status for check in h3run.verify(run.video)}


def test_neighbouring_seeds_share_no_pass():
    assert len({pass_seed(seed, index) for seed in range(50) for index in range(50)}) == 2500 and pass_seed(7, 0) == 7


def test_sound_stays_in_step_and_does_not_click_at_a_join(runner, tmp_path, monkeypatch):
    levels = iter([0.4, -0.4, 0.4])
    monkeypatch.setattr(Vaes, "decode_audio", lambda *_: np.full((2, 165_600), next(levels), np.float32))
    with av.open(str(runner.generate(LONG, tmp_path).video)) as file:
        sound = np.concatenate([block.to_ndarray()[0] for block in file.decode(audio=0)])[:350_000]
    assert np.abs(np.diff(sound[2000:])).max() < 0.02
    crossings = np.nonzero(np.diff(np.sign(sound[2000:])))[0] + 2000
    assert crossings == pytest.approx([123 * 32000 / 24 + 800, 246 * 32000 / 24 + 800], abs=30)


def test_a_short_preset_is_as_long_as_its_duration(runner, tmp_path):
    assert len(list(read_frames(runner.generate(small(preset="back", duration=2, steps=1), tmp_path).video))) == 48
