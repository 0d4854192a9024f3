"""Against upstream's own outputs on the tiny model. tests/fixtures/README.md says where they come from."""

import json
from itertools import accumulate, pairwise

import av
import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support import CASE_NAMES, CASES, TINY, relative_error

import h3run
from h3run.progress import silent
from h3run.record.video import read_frames
from h3run.routing.patch import load_patch
from h3run.runner.engine import initial_noise
from h3run.runner.job import prepare
from h3run.runner.modulation import timesteps
from h3run.runner.pixels import decode_audio, decode_video, encode_first_frame
from h3run.runner.sampling import sigmas
from h3run.runner.sequence import video_rows

TOLERANCE = 3e-4
BF16_TOLERANCE = 4e-2
every_case = pytest.mark.parametrize("name", CASE_NAMES)


def reference(name):
    return json.loads((CASES / f"{name}.expected.json").read_text()), load_file(CASES / f"{name}.safetensors")


def checkpoint(name):
    return "none" if name == "base-model" else None


def latents_error(cli, tmp_path, name, *flags):
    flags += ("--checkpoint", "none") if checkpoint(name) else ()
    [run] = cli("generate", CASES / f"{name}.json", "--model", TINY, "--save-latents", "--json", *flags).json
    assert run == {"status": "ok", "video": "generated.mp4", "record": "generated.run.json", "error": None}
    ours, (_, theirs) = load_file(tmp_path / "generated.latents.safetensors"), reference(name)
    return max(relative_error(ours[part], theirs[part]) for part in ("video", "audio"))


@every_case
def test_the_command_computes_what_upstream_computes(cli, tmp_path, name):
    assert latents_error(cli, tmp_path, name, "--device", "cpu") < TOLERANCE
    expected, theirs = reference(name)
    record = json.loads((tmp_path / "generated.run.json").read_text(encoding="utf-8"))
    assert record["clauses"] == (expected["clauses"] or [])
    assert (record["mask_sha256"], record["routing"][0]["rows"]) == (expected["mask_sha256"], expected["rows"])

    frames = list(read_frames(tmp_path / "generated.mp4"))
    assert (len(frames), frames[0].shape) == (record["plan"]["num_frames"], theirs["frames"].shape[1:])
    with av.open(str(tmp_path / "generated.mp4")) as file:
        video, audio = file.streams
        assert (video.codec.name, video.format.name, video.guessed_rate) == ("h264", "yuv420p", 24)
        assert (audio.codec.name, audio.rate, audio.channels) == ("aac", 32000, 2)
        assert abs(audio.duration - expected["audio_samples"]) <= 32


@every_case
@torch.no_grad()
def test_each_stage(name):
    expected, theirs = reference(name)
    runner = h3run.Runner(TINY, "cpu", checkpoint=checkpoint(name))
    job = prepare(CASES / f"{name}.json", runner.card.defaults)
    tokens = runner.pipeline.tokens(job, 0, job.first_frame)[:1]
    engine, layout = runner.pipeline.engine(silent), tokens[0].layout
    models = engine.models

    noise = initial_noise(job.timeline.seed, layout, models.transformer.config, torch.device("cpu"))
    texts = engine.embedder.embed(tokens, [], silent)
    velocity = engine.velocity(engine.branches(tokens, texts, job.first_frame), 1, job.steps, silent)(noise, 0)
    for part in ("video", "audio"):
        if f"noise_{part}" in theirs:
            assert getattr(noise, part).bfloat16().view(torch.int16).equal(theirs[f"noise_{part}"].view(torch.int16))
            assert relative_error(getattr(velocity, part), theirs[f"velocity_{part}"]) < TOLERANCE
    assert relative_error(torch.cat(texts[0]), theirs["prompt_embeds"]) < TOLERANCE
    first_frame = video_rows(encode_first_frame(models.vae, job.first_frame))
    assert relative_error(first_frame, theirs["first_frame_rows"]) < TOLERANCE

    bounds = [list(pair) for pair in pairwise(accumulate(layout.clause_rows, initial=layout.head_rows))]
    assert bounds == theirs.get("clause_rows", torch.empty(0)).tolist()
    assert layout.tags().tolist() == theirs["token_tags"].tolist()
    assert np.abs(layout.positions(load_patch().rules) - theirs["position_ids"].numpy()).max() < 1e-9

    frames = np.concatenate(list(decode_video(models.vae, theirs["video"])))[expected["frame_indices"]]
    assert np.abs(frames.astype(int) - theirs["frames"].numpy()).max() <= 1
    sound = torch.from_numpy(decode_audio(models.audio_vae, theirs["audio"]))
    assert sound.shape == (2, expected["audio_samples"])
    assert relative_error(sound[:, :4000], theirs["waveform_start"]) < TOLERANCE


def test_the_first_frames_timestep_which_the_cases_cannot_see():
    times = timesteps(sigmas(TINY, "scheduler", 50)[:-1], sigmas(TINY, "audio_scheduler", 50)[:-1])
    assert times.shape == (50, 3) and times[:, 2].tolist() == [pytest.approx(0.999)] * 50
    assert times[25].tolist() == pytest.approx([1 - 6 / 6.5, 1 - 1.5 / 2, 0.999])
    assert timesteps(torch.tensor([0.0005]), torch.zeros(1))[0, 2] == pytest.approx(0.9995)


@pytest.mark.parametrize("mistake", [("--patch", "unrouted"), ("--checkpoint", "none"), ("--steps", 3)])
def test_the_cases_notice_a_mistake(cli, tmp_path, mistake):
    assert latents_error(cli, tmp_path, "free-text", "--device", "cpu", *mistake) > 10 * TOLERANCE


@every_case
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_bf16_is_within_rounding(cli, tmp_path, name, device):
    assert latents_error(cli, tmp_path, name, "--device", device, "--precision", "bf16") < BF16_TOLERANCE


@pytest.mark.gpu
@every_case
def test_fp32_on_a_gpu(cli, tmp_path, name):
    assert latents_error(cli, tmp_path, name, "--device", "cuda", "--precision", "fp32") < TOLERANCE
