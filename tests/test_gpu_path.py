"""What only a GPU runs in earnest, taken as far as a CPU can: Triton's interpreter and compiler, and torch.compile."""

import os
import shutil
import sys
import types

import pytest
import torch
from safetensors.torch import load_file
from support import ROOT, TINY, latents_hashes, relative_error, run_process, small

import h3run
from h3run.loader import hardware
from h3run.loader.models import compile_blocks
from h3run.loader.profiles import load_profile
from h3run.progress import silent
from h3run.resources import cache_folder
from h3run.routing import kernels

needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs g++")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]

INTERPRETED = """
import torch
from h3run.routing import merge, merge_triton
from test_routing import CPU, RULES, Routes, random_layout, random_qkv, relative_error, textbook_attention

merge.Reads.merge_into = lambda self, *tensors: merge_triton.merge_on_gpu(
    *tensors, self.bounds, self.most_readers
)
for seed in range(4):
    layout = random_layout(seed)
    qkv = random_qkv(layout, seed).unbind(1)
    print(relative_error(Routes(layout, RULES.reads, CPU).attend(*qkv, "cpu"), textbook_attention(*qkv, layout)))
"""


def test_the_triton_merge_is_right_in_the_interpreter():
    pytest.importorskip("triton")
    result = run_process(
        [sys.executable, "-c", INTERPRETED], cwd=ROOT / "tests", env=os.environ | {"TRITON_INTERPRET": "1"}
    )
    errors = list(map(float, result.out.split()))
    assert len(errors) == 4 and max(errors) < 1e-5, result.err


@pytest.mark.parametrize("capability", [80, 89, 90])
def test_the_triton_merge_compiles_for_real_cards(capability):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    from h3run.routing.merge_triton import TILE_ROWS, merge_tile

    constants = {"HEADS": 56, "DIM": 128, "TILE": TILE_ROWS}
    types_in_order = [*["*bf16"] * 2, "*fp32", *["*bf16"] * 3, "*i64", *["i32"] * 3, *["constexpr"] * 3]
    source = triton.compiler.ASTSource(
        merge_tile, dict(zip(merge_tile.arg_names, types_in_order, strict=True)), constants
    )
    compiled = triton.compile(source, target=GPUTarget("cuda", capability, 32))
    assert compiled.asm["cubin"] and "mma" in compiled.asm["ptx"]


@pytest.mark.parametrize("name", ["flash", "cudnn"])
def test_torchs_cuda_kernels_take_our_arguments(name):
    q, keys = torch.empty(50, 4, 128, device="meta").bfloat16(), torch.empty(70, 4, 128, device="meta").bfloat16()
    out, lse = kernels.KERNELS[name](q, keys, keys)
    assert (out.shape, lse.shape, lse.dtype) == (q.shape, (50, 4), torch.float32)


@pytest.fixture
def fa3_stand_in(monkeypatch):
    """FlashAttention-3's FP8 interface, computed on the CPU."""

    def flash_attn_func(q, k, v, q_descale, k_descale, v_descale, return_attn_probs):
        assert q.dtype == kernels.FP8 and q_descale.shape == (1, q.shape[2])
        scaled = [x[0].float() * scale.T for x, scale in ((q, q_descale), (k, k_descale), (v, v_descale))]
        out, lse = kernels.KERNELS["cpu"](*scaled)
        return out[None], lse.T[None]

    monkeypatch.setitem(sys.modules, "fa3_fwd_interface", types.SimpleNamespace(flash_attn_func=flash_attn_func))


@needs_compiler
def test_fp8_attention_inside_compiled_blocks_does_not_compile_again(fa3_stand_in, monkeypatch, tmp_path):
    torch.compiler.reset()
    monkeypatch.setattr("h3run.loader.models.choose_kernel", lambda *_: "fa3-fp8")
    compiled = h3run.Runner(TINY, "cpu", profile="fp8")
    models = compiled.pipeline.engine(silent).models
    compile_blocks(models.transformer, models.vae)
    compiled.generate(small(), tmp_path / "a.mp4")
    with torch.compiler.set_stance("fail_on_recompile"):
        run = compiled.generate(small(slots=["W+A+J+F", "S", ""] * 4, prompt="A longer prompt."), tmp_path / "b.mp4")
    assert run.read_record().build.attention_kernel == "fa3-fp8"


@needs_compiler
def test_fp8_attention_is_scaled_so_that_large_values_survive(fa3_stand_in):
    q, k, v = torch.randn(3, 90, 2, 16, generator=torch.Generator().manual_seed(0))
    for ours, exact in zip(*(kernels.KERNELS[name](q, k, v * 1e4) for name in ("fa3-fp8", "cpu")), strict=True):
        assert relative_error(ours, exact) < 0.1


@needs_compiler
@pytest.mark.parametrize("device", DEVICES)
def test_compiled_blocks_serve_every_timeline_without_compiling_again(tmp_path, runner, device):
    torch.compiler.reset()
    compiled = h3run.Runner(TINY, device, resident_blocks=1)
    if device == "cpu":
        models = compiled.pipeline.engine(silent).models
        compile_blocks(models.transformer, models.vae)
    a, b = small(), small(slots=["W+A+J+F", "S", ""] * 4, prompt="Another and longer prompt.", cfg_scale=2)

    graphs = torch._dynamo.utils.counters["stats"]
    before = graphs["unique_graphs"]
    first = compiled.generate(a, tmp_path / "a.mp4")
    assert graphs["unique_graphs"] > before and any(cache_folder().glob("compiled-*/fxgraph/*"))
    with torch.compiler.set_stance("fail_on_recompile"):
        compiled.generate(b, tmp_path / "b.mp4", save_latents=True)
        assert latents_hashes(compiled.generate(a, tmp_path / "a-again.mp4")) == latents_hashes(first)

    runner.generate(b, tmp_path / "eager.mp4", save_latents=True)
    ours, eager = (load_file(tmp_path / f"{name}.latents.safetensors")["video"] for name in ("b", "eager"))
    assert relative_error(ours, eager) < (1e-5 if device == "cpu" else 4e-2)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("profile", ["exact", "fp8"])
def test_streamed_blocks_give_the_same_bits_as_resident_ones(tmp_path, profile, device):
    def made(resident):
        streaming = h3run.Runner("mini", device, profile=profile, resident_blocks=resident)
        return streaming.generate(small(cfg_scale=2), tmp_path / f"{resident}.mp4")

    resident = made(6)
    for count in (0, 1, 5):
        streamed = made(count)
        assert latents_hashes(streamed) == latents_hashes(resident)
        assert streamed.read_record().build.placement == f"{count} of 6 blocks resident, {6 - count} streamed"


@pytest.mark.parametrize("device", DEVICES)
def test_the_profiles_are_near_exact_probed_and_named(tmp_path, device):
    latents, records = {}, {}
    for profile in ("exact", "fp8", "fast"):
        run = h3run.Runner(TINY, device, profile=profile).generate(
            small(steps=50), tmp_path / f"{profile}.mp4", save_latents=True
        )
        latents[profile], records[profile] = (
            load_file(tmp_path / f"{profile}.latents.safetensors")["video"],
            run.read_record(),
        )
        assert records[profile].build.profile == profile and records[profile].routing[0].largest_forbidden_read == 0
    assert (
        1e-3
        < relative_error(latents["fp8"], latents["exact"])
        < relative_error(latents["fast"], latents["exact"])
        < 0.5
    )
    assert [record.result.passes[0].evaluations for record in records.values()] == [50, 50, 23]


def test_the_fast_profiles_schedule():
    fast = load_profile("fast")
    assert fast.evaluated_steps(50) == [*range(15), 16, 18, 20, 22, 24, 32, 40, 48]
    assert (fast.fp8_blocks(50), load_profile("exact").fp8_blocks(50)) == (range(4, 46), range(0))


@pytest.fixture
def card(monkeypatch):
    def pretend(capability, fa3=False):
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "test card")
        monkeypatch.setattr(kernels, "has_fa3", lambda: fa3)

    return pretend


@pytest.mark.parametrize(
    ("capability", "fa3", "fp8", "kernel"),
    [
        ((9, 0), True, False, "fa3"),
        ((9, 0), True, True, "fa3-fp8"),
        ((9, 0), False, True, "cudnn"),
        ((8, 0), True, False, "flash"),
        ((8, 9), True, True, "flash"),
        ((10, 0), True, False, "cudnn"),
    ],
)
def test_each_card_gets_a_kernel_that_it_can_run(card, capability, fa3, fp8, kernel):
    card(capability, fa3)
    assert kernels.choose_kernel(torch.device("cuda"), torch.bfloat16, 128, fp8) == kernel


def test_a_card_without_fp8_is_refused_and_each_process_takes_its_own(card, monkeypatch):
    card((8, 0))
    with pytest.raises(h3run.InputError, match=r"needs FP8.*--profile exact"):
        hardware.choose_hardware("cuda", None, load_profile("fast"))
    monkeypatch.setenv("LOCAL_RANK", "1")
    chosen = hardware.choose_hardware("cuda", None, load_profile("exact"))
    assert (str(chosen.device), chosen.precision) == ("cuda:1", "bf16")
