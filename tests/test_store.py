"""A stored pass is found only by the same request, on the same build."""

import shutil
from dataclasses import fields, replace

import pytest
from PIL import Image
from support import TINY, fail_on_call, one_pass, request_for, segments, small

import h3run
from h3run.routing import merge
from h3run.runner import one_pass as passes
from h3run.runner.request import PassRequest
from h3run.runner.store import PassStore


@pytest.fixture
def stored(runner, tmp_path):
    request, made = request_for(runner, small()), one_pass(runner, small())
    PassStore(tmp_path, runner.build, reuse=True).add(request, made, b"a video")
    return request, made.made.kernels


def test_every_part_of_the_request_and_every_kernel_is_in_the_key(runner, tmp_path, stored):
    (request, kernels), store = stored, PassStore(tmp_path, runner.build, reuse=True)
    assert store.find(request, kernels).array("mp4").tobytes() == b"a video"
    changes = {
        "prompt": "A cat.",
        "image": Image.frombytes("RGB", request.image.size[::-1], request.image.tobytes()),
        "last_frame": request.image,
        "clauses": (*request.clauses[1:], "another"),
        "frames": 39,
        "seed": 1,
        "sigmas": request.sigmas._replace(audio=request.sigmas.video),
        "guidance": 2.0,
    }
    assert changes.keys() == {field.name for field in fields(PassRequest)} - {"branches"}  # which follow from these
    assert not any(store.find(replace(request, **{name: value}), kernels) for name, value in changes.items())
    assert not any(store.find(request, kernels | {piece: "another"}) for piece in kernels)


@pytest.mark.parametrize(
    "options", [{"profile": "fast"}, {"precision": "bf16"}, {"checkpoint": "none"}, {"patch": "unrouted"}, {}]
)
def test_another_profile_precision_lora_patch_or_weight_misses(tmp_path, stored, options):
    model = shutil.copytree(TINY, tmp_path / "moved")
    assert PassStore(tmp_path, h3run.Runner(model, "cpu", resident_blocks=0).build, reuse=True).find(*stored)
    if not options:
        weights = model / "audio_vae/diffusion_pytorch_model.safetensors"
        weights.write_bytes(weights.read_bytes()[:-1] + b"!")
    assert not PassStore(tmp_path, h3run.Runner(model, "cpu", **options).build, reuse=True).find(*stored)


def test_a_run_that_gave_up_a_kernel_still_resumes(tmp_path, monkeypatch):
    timeline = small(**segments((0, 7, "W")), steps=1)
    monkeypatch.setitem(merge.MERGES, "batched", None)
    fail_on_call(monkeypatch, passes, "denoise", 2, KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        h3run.Runner(TINY, "cpu").generate(timeline, tmp_path)
    made = h3run.Runner(TINY, "cpu").generate(timeline, tmp_path).read_record().result.passes
    assert [(it.reused, it.kernels["merge"]) for it in made] == [(True, "plain"), (False, "plain")]


def test_a_run_that_must_make_its_passes_afresh_finds_none_that_may_have_come_from_the_cache(runner, tmp_path, stored):
    assert PassStore(tmp_path, runner.build, reuse=True).find(*stored)
    assert not PassStore(tmp_path, runner.build, reuse=False).find(*stored)
