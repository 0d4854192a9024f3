"""Against upstream's own outputs on the tiny model. tests/fixtures/README.md says where they come from."""

import json
from itertools import accumulate, pairwise

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support import CASE_NAMES, CASES, DEVICES, TINY, one_pass, relative_error, request_for

import h3run
from h3run.loader.folder import Configs
from h3run.media.frames import read_frames
from h3run.model.modulation import timesteps
from h3run.model.sequence import Branch, video_rows
from h3run.model.vaes import encode_image
from h3run.progress import silent
from h3run.runner.noise import initial_noise
from h3run.runner.one_pass import load_for
from h3run.runner.sampling import sigmas_of, velocity_of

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
@pytest.mark.usefixtures("real_sound")
def test_the_command_computes_what_upstream_computes(cli, tmp_path, name):
    import av  # not at the top: the GPU's tests run without it

    assert latents_error(cli, tmp_path, name, "--device", "cpu") < TOLERANCE
    expected, theirs = reference(name)
    record = json.loads((tmp_path / "generated.run.json").read_text(encoding="utf-8"))
    assert record["clauses"] == (expected["clauses"] or [])
    assert (record["mask_sha256"], record["routing"][0]["rows"]) == (expected["mask_sha256"], expected["rows"])

    frames = list(read_frames(tmp_path / "generated.mp4"))
    assert (len(frames), frames[0].shape) == (record["plan"]["num_frames"], theirs["frames"].shape[1:])
    with av.open(str(tmp_path / "generated.mp4")) as file:
        video, audio = file.streams
        pictures, sound = video.codec_context, audio.codec_context
        assert (pictures.name, pictures.format.name, video.guessed_rate) == ("h264", "yuv420p", 24)
        assert (sound.name, sound.sample_rate, sound.channels) == ("aac", 32000, 2)
        assert abs(audio.duration - expected["audio_samples"]) <= 32


@every_case
@torch.no_grad()
@pytest.mark.usefixtures("real_sound")
def test_each_stage(name):
    expected, theirs = reference(name)
    runner = h3run.Runner(TINY, "cpu", checkpoint=checkpoint(name))
    model, request = runner.model, request_for(runner, CASES / f"{name}.json")
    load_for(model, request, [], silent)
    tokens = request.branches[:1]
    layout, vaes = tokens[0].layout, model.vaes

    noise = initial_noise(request.seed, layout, model.config, torch.device("cpu"))
    texts = model.embedder.embed(tokens, [], silent)
    images = [encode_image(vaes.video, image) for image in tokens[0].images]
    branch = Branch(model.transformer.module, layout, texts[0], torch.cat(images, dim=2), model.rules)
    velocity = velocity_of(model, [branch], request.sigmas, 1, silent)(noise, 0)
    for part in ("video", "audio"):
        if f"noise_{part}" in theirs:
            assert getattr(noise, part).bfloat16().view(torch.int16).equal(theirs[f"noise_{part}"].view(torch.int16))
            assert relative_error(getattr(velocity, part), theirs[f"velocity_{part}"]) < TOLERANCE
    assert relative_error(torch.cat(texts[0]), theirs["prompt_embeds"]) < TOLERANCE
    their_images = [theirs[name] for name in ("first_frame_rows", "last_frame_rows") if name in theirs]
    for image, rows in zip(images, their_images, strict=True):
        assert relative_error(video_rows(image), rows) < TOLERANCE

    bounds = [list(pair) for pair in pairwise(accumulate(layout.clause_rows, initial=layout.head_rows))]
    assert bounds == theirs.get("clause_rows", torch.empty(0)).tolist()
    assert layout.tags().tolist() == theirs["token_tags"].tolist()
    assert np.abs(layout.positions(model.rules) - theirs["position_ids"].numpy()).max() < 1e-9

    frames = np.concatenate(list(vaes.decode_video(theirs["video"], "eager")))[expected["frame_indices"]]
    assert np.abs(frames.astype(int) - theirs["frames"].numpy()).max() <= 1
    sound = torch.from_numpy(vaes.decode_audio(theirs["audio"]))
    assert sound.shape == (2, expected["audio_samples"])
    assert relative_error(sound[:, :4000], theirs["waveform_start"]) < TOLERANCE


def test_the_first_frames_timestep_which_the_cases_cannot_see():
    times = timesteps(*torch.tensor(sigmas_of(Configs.of_diffusers(TINY), 50))[:, :-1])
    assert times.shape == (50, 3) and times[:, 2].tolist() == [pytest.approx(0.999)] * 50
    assert times[25].tolist() == pytest.approx([1 - 6 / 6.5, 1 - 1.5 / 2, 0.999])
    assert timesteps(torch.tensor([0.0005]), torch.zeros(1))[0, 2] == pytest.approx(0.9995)


@pytest.mark.parametrize("mistake", [("--patch", "unrouted"), ("--checkpoint", "none"), ("--steps", 3)])
def test_the_cases_notice_a_mistake(cli, tmp_path, mistake):
    assert latents_error(cli, tmp_path, "free-text", "--device", "cpu", *mistake) > 10 * TOLERANCE


def pass_error(name, device, precision):
    runner = h3run.Runner(TINY, device, precision=precision, checkpoint=checkpoint(name))
    ours, (_, theirs) = one_pass(runner, CASES / f"{name}.json"), reference(name)
    assert not runner.model.kernels.given_up
    return max(relative_error(ours.video_latents, theirs["video"]), relative_error(ours.audio_latents, theirs["audio"]))


@every_case
@pytest.mark.parametrize("device", DEVICES)
def test_bf16_is_within_rounding(name, device):
    assert pass_error(name, device, "bf16") < BF16_TOLERANCE


@pytest.mark.gpu
@every_case
def test_fp32_on_a_gpu(name, monkeypatch):
    monkeypatch.setenv("H3RUN_DISABLE", "compiled")  # the other precision's cases wait for the compiler
    assert pass_error(name, "cuda", "fp32") < TOLERANCE
