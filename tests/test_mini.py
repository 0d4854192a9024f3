"""From timeline to video to verdict, with the built-in model, and from a wheel."""

import getpass
import json
import os
import sys
import zipfile

import numpy as np
import pytest
import torch
from diffusers import AutoencoderKLMiniMaxH3
from support import EXAMPLES, ON_MINI, ROOT, command, run_process

import h3run
from benchmarks.mini import LONG_PROMPT, path_score, seam_ratio
from h3run.model import compiling
from h3run.record import provenance
from h3run.resources import cache_folder
from h3run.schedule.keys import parse_keys
from training import world
from training.examples import picture
from training.registration import score_path


def test_the_quick_start_follows_its_timeline_and_says_what_it_is(cli, tmp_path):
    made = cli("generate", EXAMPLES / "quickstart.json", *ON_MINI)
    result = cli("evaluate", "generated.mp4", "--json").json
    assert [stretch["verdict"] for stretch in result["stretches"]] == ["pass"] * 4
    record = json.loads((tmp_path / "generated.run.json").read_text())
    assert "not H3-World" in made.err and "not H3-World" in record["build"]["model_notice"]
    assert record["request"]["timeline"].items() >= {"width": 128, "height": 96, "steps": 6}.items()


def test_generate_needs_nothing_that_windows_lacks(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "resource", None)
    monkeypatch.delattr(os, "getuid")
    monkeypatch.setenv("USER", "someone")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(cache_folder() / "elsewhere"))
    assert cli("generate", EXAMPLES / "preset.json", *ON_MINI, "--num-frames", 22).code == 0
    compiling._keep_graphs_with_the_weights()
    assert (cache_folder() / f"compiled-{getpass.getuser()}").is_dir()


def test_without_its_lora_mini_ignores_the_timeline(tmp_path):
    run = h3run.Runner("mini", "cpu", checkpoint="none").generate(EXAMPLES / "slots.json", tmp_path)
    result = h3run.evaluate(run.video)
    assert (result.verdict, result.blame) == ("fail", "mechanism")


@pytest.fixture(scope="module")
def runner():
    return h3run.Runner("mini", "cpu")


def test_mini_keeps_to_the_true_path_and_shows_no_seams(runner):
    video = runner.render(EXAMPLES / "quickstart.json")
    assert path_score(video).follows
    assert seam_ratio(video.frames, 32) < 1.3 and seam_ratio(video.frames, 16) < 1.3


def test_a_long_prompt_does_not_move_the_camera(runner):
    score = path_score(runner.render(EXAMPLES / "preset.json", preset="still", prompt=LONG_PROMPT))
    assert score.follows and score.drift < 3


def test_mini_walks_back_from_the_nearest_view(runner):
    nearest = picture(np.array([50, 80, world.NEAREST], np.float32))
    score = path_score(runner.render(EXAMPLES / "preset.json", preset="back", first_frame=nearest))
    assert score.picture_error < 15 and score.zoom_drift < 0.2  # of the 0.49 that it walks


def test_the_decoder_fits_the_fp16_that_a_gpu_runs_it_in():
    decoder = AutoencoderKLMiniMaxH3.from_pretrained(ROOT / "h3run/mini/vae").decoder.requires_grad_(False)
    for size in ((6, 8), (2, 2)):
        latents = torch.randn(1, 24, 7, *size, generator=torch.Generator().manual_seed(0))
        with torch.autocast("cpu", torch.float16):
            halved = decoder(latents)
        assert (halved - decoder(latents)).square().mean().sqrt() < 0.01


def test_the_path_score_tells_a_true_video_from_a_wrong_one():
    def rendered(keys):
        speeds = np.stack([world.speed(parse_keys(it)) for it in keys])
        return np.stack([picture(camera) for camera in world.travel(np.array([170, 20, 0.3], np.float32), speeds)])

    asked = ["W+J+F"] * 20 + ["A"] * 12 + [""] * 12
    true = score_path(rendered(asked), asked)
    assert true.worst_miss < 0.05 and true.drift < 0.1 and true.picture_error < 1
    for done in (["J+F"] * 20 + asked[20:], ["W+J"] * 20 + asked[20:], asked[:20] + ["D"] * 12 + asked[32:]):
        assert not score_path(rendered(done), asked).follows
    assert not score_path(np.full((44, 96, 128, 3), 128, np.uint8), [""] * 44).follows
    with pytest.raises(ValueError, match="known keys for each"):
        score_path(rendered(asked), asked[1:])


def test_the_seam_ratio_sees_a_step_between_patches():
    slope = np.broadcast_to(np.arange(128, dtype=np.uint8)[:, None], (1, 96, 128, 3))
    assert seam_ratio(slope) == 1
    assert seam_ratio(slope + slope // 32 * 2) == 3


@pytest.mark.slow
def test_the_wheel_is_whole_away_from_the_checkout(tmp_path):
    assert run_process([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT).code == 0
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
        sizes = {item.filename: item.file_size for item in wheel.infolist()}
    assert {name.split("/")[0] for name in sizes if ".dist-info/" not in name} == {"h3run"}
    assert {
        "h3run/py.typed",
        "h3run/reports/templates/report.html",
        "h3run/configs/experiments/presets.toml",
    } <= set(sizes)
    assert sum(size for name, size in sizes.items() if name.startswith("h3run/mini/")) < 8 * 10**6

    installed = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}}
    assert str(tmp_path / "site") in run_process([sys.executable, "-c", "import h3run; print(h3run)"], **installed).out
    installed["env"]["H3RUN_COMMIT"] = "abc123"
    made = run_process(command("generate", EXAMPLES / "preset.json", *ON_MINI), **installed)
    assert made.code == 0, made.err
    build = json.loads((tmp_path / "generated.run.json").read_text())["build"]
    assert (build["source_sha256"], build["commit"]) == (provenance.source_sha256(), "abc123")
