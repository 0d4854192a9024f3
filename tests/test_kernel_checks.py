"""An untried card: each optimised piece may raise or be wrong, and the run must still be right."""

import sys
from types import SimpleNamespace

import pytest
import torch
from support import ON_TINY, TINY, one_pass, relative_error, small, what_was_made, write_json
from test_gpu_path import as_on_a_gpu

import h3run
from h3run.model import checks, compiling
from h3run.routing import attention, kernels, merge

SOUND, SOUND_FP8 = kernels.KERNELS["cpu"], kernels.KERNELS["cpu-fp8"]


def raises(*_, **__):
    raise RuntimeError("no kernel image is available\nfor this device")


def wrong_scale(q, k, v):
    return SOUND(q * 1.1, k, v)


def wrong_base(q, k, v):
    out, lse = SOUND(q, k, v)
    return out, lse * 1.4427


def wrong_on_views(q, k, v):
    return SOUND(q, k, v.as_strided(v.shape, q.stride()))


def latents_and_kernels(runner, timeline=None):
    made = one_pass(runner, timeline or small())
    return made.video_latents, made.made.kernels


@pytest.mark.parametrize("faulty", [raises, wrong_scale, wrong_base, wrong_on_views])
def test_a_faulty_attention_kernel_gives_way(runner, monkeypatch, caplog, faulty):
    monkeypatch.setitem(kernels.KERNELS, "cudnn", faulty)
    monkeypatch.setattr("h3run.model.kernels.exact_kernels", lambda *_: ["cudnn", "cpu", "masked"])
    latents, ran = latents_and_kernels(h3run.Runner(TINY, "cpu"))
    assert ran["attention"] == "cpu" and (latents == one_pass(runner, small()).video_latents).all()
    [line] = caplog.messages
    assert line.startswith("attention: cudnn failed its check") and line.endswith("so cpu runs instead")
    assert ("available for this device" if faulty is raises else "from the plain form") in line


@pytest.mark.parametrize("faulty", [raises, lambda reads, out, so_far, *_: out[: len(so_far)].copy_(so_far)])
def test_a_faulty_merge_gives_way(runner, monkeypatch, faulty):
    right = one_pass(runner, small()).video_latents
    monkeypatch.setitem(merge.MERGES, "batched", faulty)
    latents, ran = latents_and_kernels(h3run.Runner(TINY, "cpu"))
    assert (ran["attention"], ran["merge"]) == ("cpu", "plain") and relative_error(latents, right) < 1e-5


@pytest.mark.parametrize("faulty", [raises, lambda x, weight, scale: x.new_zeros(len(x), len(weight))])
def test_a_faulty_8_bit_matmul_gives_way_to_the_exact_one(runner, monkeypatch, faulty):
    monkeypatch.setattr(checks, "fp8_matmul", faulty)
    monkeypatch.setenv("H3RUN_DISABLE", "cpu-fp8")
    latents, ran = latents_and_kernels(h3run.Runner(TINY, "cpu", profile="fp8"))
    assert ran["8-bit product"] == "off" and (latents == one_pass(runner, small()).video_latents).all()


def test_fast_tries_int8_when_fp8_fails(monkeypatch):
    monkeypatch.setattr(checks, "fp8_matmul", raises)
    monkeypatch.setenv("H3RUN_DISABLE", "cpu-fp8")
    (latents, ran), (right, _) = (latents_and_kernels(h3run.Runner(TINY, "cpu", profile=it)) for it in ("fast", "int8"))
    assert ran["8-bit product"] == "int8" and (latents == right).all()


@pytest.mark.parametrize(("corrects_lse", "ran"), [(True, "sage"), (False, "off")])
def test_sage_attention_must_correct_for_its_smoothed_keys(runner, monkeypatch, corrects_lse, ran):
    def sageattn(q, k, v, tensor_layout="HND", is_causal=False, sm_scale=None, return_lse=False):
        """Version 2's interface, with its smoothing, and its NaN for a channel of zeros."""
        assert tensor_layout == "NHD" and return_lse
        mean, largest = k[0].mean(0), v[0].abs().amax(0)
        out, lse = SOUND(q[0], k[0] - mean, v[0] / largest)
        correction = (q[0] * mean).sum(-1) * q.shape[-1] ** -0.5 if corrects_lse else 0
        return (out * largest)[None], (lse + correction).T[None]

    monkeypatch.setitem(sys.modules, "sageattention", SimpleNamespace(sageattn=sageattn))
    monkeypatch.setenv("H3RUN_DISABLE", "int8")
    trying = h3run.Runner(TINY, "cpu", profile="int8")
    trying.model.kernels._forms["8-bit attention"].insert(0, "sage")
    latents, forms = latents_and_kernels(trying)
    assert forms["8-bit attention"] == ran and relative_error(latents, one_pass(runner, small()).video_latents) < 1e-5


def test_8_bit_attention_that_loses_a_mean_on_long_sequences_gives_way_on_those(monkeypatch):
    def lossy(q, k, v, *scales):
        out, lse = SOUND_FP8(q, k, v, *scales)
        return out * (0.975 if len(k) > 300 else 1), lse

    monkeypatch.setitem(kernels.KERNELS, "cpu-fp8", lossy)
    runner = h3run.Runner(TINY, "cpu", profile="fp8")
    assert one_pass(runner, small()).made.probed[0].kernels == ["cpu-fp8"]
    long = one_pass(runner, small(preset="back", steps=1)).made
    assert long.probed[0].kernels == ["cpu"] and long.kernels["8-bit attention"] == "off"


@pytest.mark.parametrize("faulty", [raises, lambda block, *inputs: block(*inputs).flip(-1)])
def test_faulty_compiled_blocks_give_way(runner, monkeypatch, faulty):
    monkeypatch.setattr(compiling, "_compiled", lambda *_, **__: faulty)
    made, right = one_pass(as_on_a_gpu(h3run.Runner(TINY, "cpu")), small()), one_pass(runner, small())
    assert what_was_made(made) == what_was_made(right) and (made.frames == right.frames).all()


def test_the_command_says_why_fa3_cannot_be_imported_and_the_record_names_what_ran(cli, tmp_path, monkeypatch):
    (tmp_path / "fa3_fwd_interface.py").write_text("raise ImportError('libcudart.so.13: cannot open shared object')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "fa3_fwd_interface", raising=False)
    monkeypatch.setattr("h3run.model.kernels.exact_kernels", lambda *_: ["fa3", "cpu"])
    assert kernels.has_fa3()
    result = cli("generate", write_json(tmp_path / "t.json", small()), *ON_TINY, "--seeds", "0-1")
    assert result.code == 0 and result.err.count("libcudart.so.13") == 1
    assert h3run.Run("ok", tmp_path / "t-seed1.mp4", None).read_record().build.attention_kernel == "cpu"


def test_with_no_right_kernel_the_run_stops(monkeypatch, tmp_path):
    monkeypatch.setitem(kernels.KERNELS, "cpu", raises)
    monkeypatch.setattr(attention, "plain_attention", lambda q, *_: torch.zeros_like(q))
    with pytest.raises(h3run.RunError, match=r"masked failed its check.*there is no other"):
        h3run.Runner(TINY, "cpu").generate(small(), tmp_path)


def test_an_unknown_switch_is_refused(monkeypatch):
    monkeypatch.setenv("H3RUN_DISABLE", "fa4")
    with pytest.raises(h3run.InputError, match=r"'fa4'; it takes any of: .*fa3"):
        h3run.Runner(TINY, "cpu")
