"""What only a GPU runs in earnest, taken as far as a CPU can: Triton's interpreter and compiler, and torch.compile."""

import gc
import json
import os
import shutil
import sys
import types
import weakref
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from support import (
    DEVICES,
    FP8_DEVICES,
    HAS_NO_FP8,
    ROOT,
    TINY,
    one_pass,
    relative_error,
    request_for,
    run_process,
    small,
    what_was_made,
)
from test_layouts import BLOCK_LAYERS, comfyui
from torch._subclasses.fake_tensor import FakeTensorMode

import h3run
from benchmarks import layouts
from h3run import internals
from h3run.model import checks, compiling, hardware, projection
from h3run.model.kernels import Kernels
from h3run.model.memory import pinning, placement
from h3run.model.profiles import load_profile
from h3run.model.weights.quantized import Format, Quantized, as_int8, rows_to_int8
from h3run.parallel.group import FakeGroup, Group
from h3run.resources import cache_folder
from h3run.routing import kernels
from h3run.routing.attention import Routes
from h3run.routing.layout import Layout
from h3run.routing.patch import load_patch


def compiles(test):
    needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs g++")
    return pytest.mark.slow(needs_compiler(test))


INTERPRETED = """
from h3run.routing.attention import Routes
from test_routing import CPU, RULES, random_layout, random_qkv, relative_error, textbook_attention

for seed in range(4):
    layout = random_layout(seed)
    qkv = random_qkv(layout, seed).unbind(1)
    ours = Routes(layout, RULES.reads, CPU, "triton").attend(*qkv, "cpu", 8)[:, :-8]
    print(relative_error(ours, textbook_attention(*qkv, layout)))
"""


def as_on_a_gpu(runner, **forms):
    """Have a runner on the CPU try a GPU's forms first."""
    if not runner.model.hardware.is_cuda:
        for piece, form in {"blocks": "compiled", "decoder": "compiled", **forms}.items():
            runner.model.kernels._forms[piece].insert(0, form)
    return runner


@pytest.mark.slow
def test_the_triton_merge_is_right_in_the_interpreter():
    """In a new process, not a forked one: Triton reads the variable as it is imported."""
    pytest.importorskip("triton")
    result = run_process(
        [sys.executable, "-c", INTERPRETED], cwd=ROOT / "tests", env=os.environ | {"TRITON_INTERPRET": "1"}
    )
    errors = list(map(float, result.out.split()))
    assert len(errors) == 4 and max(errors) < 1e-5, result.err


@pytest.mark.parametrize("capability", [80, 86, 89, 90, 100, 120])
@pytest.mark.slow
def test_the_triton_merge_compiles_for_real_cards(capability):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    from h3run.routing.merge_triton import TILE_ROWS, merge_tile

    constants = {"HEADS": 56, "DIM": 128, "TILE": TILE_ROWS}
    types_in_order = [*["*bf16"] * 2, "*fp32", *["*bf16"] * 3, "*i64", *["i32"] * 5, *["constexpr"] * 3]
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


@pytest.mark.parametrize("name", ["fa3", "fa3-fp8"])
def test_flash_attention_3s_own_interface_takes_our_arguments(monkeypatch, name):
    """Its Python and its shape function, without its CUDA library."""
    if not kernels.has_fa3():
        pytest.skip("needs fa3-fwd")
    if not torch.cuda.is_available():
        monkeypatch.setitem(sys.modules, "fa3_fwd._C", types.ModuleType("_C"))
    import fa3_fwd_interface  # noqa: F401

    q, keys = (torch.empty(rows, 4, 128, device="meta").bfloat16() for rows in (50, 70))
    rounded, scales = zip(*map(kernels.heads_to_fp8, (q, keys, keys)), strict=True)
    out, lse = kernels.KERNELS[name](*((*rounded, *scales) if name == "fa3-fp8" else (q, keys, keys)))
    assert (out.shape, out.dtype, lse.shape, lse.dtype) == (q.shape, torch.bfloat16, (50, 4), torch.float32)


def test_torchs_own_checks_for_cuda_take_the_8_bit_matmuls_operands():
    with FakeTensorMode():
        x, weight = (torch.empty(rows, 5376 + 128, dtype=torch.bfloat16, device="cuda") for rows in (15_946, 21_504))
        rows, codes = projection.rows_to_fp8(x), projection.rows_to_fp8(weight)
        out = internals.scaled_matmul(*rows, *codes, torch.bfloat16)
        assert (out.shape, out.dtype) == ((15_946, 21_504), torch.bfloat16)
        with pytest.raises(RuntimeError, match="scal"):  # so it does look at the scales
            internals.scaled_matmul(rows[0], rows[1].T, *codes, torch.bfloat16)
        assert internals.integer_matmul(x.to(torch.int8), weight.to(torch.int8)).shape == out.shape


@pytest.mark.gpu
@pytest.mark.skipif(not kernels.has_sage(), reason="needs SageAttention 2")
def test_the_installed_sage_attention_passes_its_check_and_the_probe():
    assert one_pass(h3run.Runner("mini", "cuda", profile="int8"), small()).made.probed[0].kernels == ["sage"]


@pytest.fixture
def fa3_stand_in(monkeypatch):
    """FlashAttention-3's FP8 interface, computed on the CPU."""

    def flash_attn_func(q, k, v, q_descale, k_descale, v_descale, return_attn_probs):
        assert q.dtype == kernels.FP8 and q_descale.shape == (1, q.shape[2])
        scaled = [x[0].float() * scale.T for x, scale in ((q, q_descale), (k, k_descale), (v, v_descale))]
        out, lse = kernels.KERNELS["cpu"](*scaled)
        return out[None], lse.T[None]

    monkeypatch.setitem(sys.modules, "fa3_fwd_interface", types.SimpleNamespace(flash_attn_func=flash_attn_func))


@compiles
def test_fp8_attention_inside_compiled_blocks_does_not_compile_again(fa3_stand_in):
    torch.compiler.reset()
    compiled = as_on_a_gpu(h3run.Runner(TINY, "cpu", profile="fp8"), **{"8-bit attention": "fa3-fp8"})
    one_pass(compiled, small())
    with torch.compiler.set_stance("fail_on_recompile"):
        made = one_pass(compiled, small(slots=["W+A+J+F", "S", ""] * 4, prompt="A longer prompt."))
    assert made.made.probed[0].kernels == ["fa3-fp8"] and not compiled.model.kernels.given_up


def test_fp8_attention_is_scaled_so_that_large_values_survive(fa3_stand_in):
    q, k, v = torch.randn(3, 90, 2, 16, generator=torch.Generator().manual_seed(0))
    v = v * 1e4
    rounded, scales = zip(*map(kernels.heads_to_fp8, (q, k, v)), strict=True)
    for ours, exact in zip(kernels.KERNELS["fa3-fp8"](*rounded, *scales), kernels.KERNELS["cpu"](q, k, v), strict=True):
        assert relative_error(ours, exact) < 0.1


@pytest.mark.parametrize("device", FP8_DEVICES)
def test_the_8_bit_matmul_is_near_the_exact_one(device):
    draw = torch.Generator().manual_seed(0)
    x, weight = (torch.randn(rows, 64, generator=draw) * torch.rand(rows, 1, generator=draw) for rows in (33, 48))
    x, weight = x.to(device, torch.bfloat16), weight.to(device, torch.bfloat16)
    assert 0.01 < relative_error(projection.fp8_matmul(x, *projection.rows_to_fp8(weight)), x @ weight.T) < 0.06


@pytest.mark.parametrize("device", DEVICES)
def test_the_integer_matmul_is_exact_and_survives_an_outlier(device):
    draw = torch.Generator().manual_seed(0)
    a, b = (torch.randint(-127, 128, (rows, 512), generator=draw, dtype=torch.int8) for rows in (33, 48))
    assert internals.integer_matmul(a.to(device), b.to(device)).cpu().equal(a.int() @ b.int().T)

    x, weight = (torch.randn(rows, 512, generator=draw).to(device) for rows in (33, 48))
    x[:, 7] = 300  # unrotated, every other input rounds to 0 or 1
    rotated, unrotated = (
        relative_error(projection.int8_matmul(x, it), x @ weight.T)
        for it in (as_int8(weight, torch.float32), Quantized(*rows_to_int8(weight)))
    )
    assert 0 < rotated < 0.015 and unrotated > 3 * rotated


@compiles
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("profile", ["exact", "int8"])
def test_int8_weights_compile_and_keep_their_lora(tmp_path, runner, device, profile):
    torch.compiler.reset()
    model = comfyui(tmp_path, transformer=lambda it: layouts.quantised(it, BLOCK_LAYERS, "int8_tensorwise", 16))
    compiled = as_on_a_gpu(h3run.Runner(model, device, profile=profile, resident_blocks=1))
    ours, right = one_pass(compiled, small()), one_pass(runner, small()).video_latents
    with torch.compiler.set_stance("fail_on_recompile"):
        one_pass(compiled, small(slots=["W+A+J+F", "S", ""] * 4, prompt="A longer prompt."))
    without_lora = relative_error(one_pass(h3run.Runner(TINY, "cpu", checkpoint="none"), small()).video_latents, right)
    assert not compiled.model.kernels.given_up and relative_error(ours.video_latents, right) < min(
        0.04, without_lora / 2
    )
    assert ours.made.kernels["8-bit product"] == ("int8" if profile == "int8" else "off")


def test_a_gpus_8_bit_matmul_gets_its_operands_as_cuda_needs_them(monkeypatch):
    def scaled_mm(a, b, scale_a, scale_b, out_dtype, use_fast_accum):
        assert a.is_contiguous() and b.T.is_contiguous() and scale_a.is_contiguous() and scale_b.is_contiguous()
        assert (scale_a.shape, scale_b.shape, scale_a.dtype) == ((len(a), 1), (1, b.shape[1]), torch.float32)
        return (a.float() @ b.float() * scale_a * scale_b).to(out_dtype)

    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    x, weight = torch.randn(2, 48, 64, generator=torch.Generator().manual_seed(0))
    matmul = internals.scaled_matmul(*projection.rows_to_fp8(x[:33]), *projection.rows_to_fp8(weight), torch.float32)
    assert relative_error(matmul, x[:33] @ weight.T) < 0.06


@compiles
@pytest.mark.parametrize("device", DEVICES)
def test_compiled_blocks_serve_every_timeline_without_compiling_again(runner, device):
    torch.compiler.reset()
    compiled = as_on_a_gpu(h3run.Runner(TINY, device, resident_blocks=1))
    a, b = small(), small(slots=["W+A+J+F", "S", ""] * 4, prompt="Another and longer prompt.", cfg_scale=2)
    graphs, counts = torch._dynamo.utils.counters["stats"], {}

    def count_graphs(stage, done, total):
        counts[stage] = graphs["unique_graphs"]

    before, first = graphs["unique_graphs"], one_pass(compiled, a, progress=count_graphs)
    # The checks ran the very graphs that the pass did.
    assert before < counts["check kernels"] < counts["check decoder"] == counts["decode"]
    assert any(cache_folder().glob("compiled-*/fxgraph/*"))
    with torch.compiler.set_stance("fail_on_recompile"):
        ours = one_pass(compiled, b)
        assert what_was_made(one_pass(compiled, a)) == what_was_made(first)
    assert not compiled.model.kernels.given_up
    assert relative_error(ours.video_latents, one_pass(runner, b).video_latents) < (1e-5 if device == "cpu" else 4e-2)

    # A share of a split step has one graph of its own, again for every timeline.
    for stance, timeline in (("default", a), ("fail_on_recompile", b)):
        with torch.compiler.set_stance(stance), compiled.model.hardware.running():
            model, layout = compiled.model, request_for(compiled, timeline).branches[0].layout
            checks.check_blocks(
                model.kernels, replace(model.hardware, group=Group(1, 2)), layout, model.rules, model.transformer
            )
    assert not model.kernels.given_up
    del model

    weight = weakref.ref(compiled.model.transformer.module.transformer_blocks[0].attn.to_qkv.weight)
    gc.disable()
    try:
        del compiled
        assert weight() is None  # with no collection: a dropped runner's GPU memory is free at once
    finally:
        gc.enable()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("profile", ["exact", "fp8"])
def test_streamed_blocks_give_the_same_bits_as_resident_ones(profile, device, monkeypatch):
    if (profile, device) == ("fp8", "cuda") and HAS_NO_FP8:
        pytest.skip("needs FP8")

    def made(resident):
        streaming = h3run.Runner("mini", device, profile=profile, resident_blocks=resident)
        return one_pass(streaming, small(cfg_scale=2))

    resident = made(6)
    for count in (0, 1, 5):
        streamed = made(count)
        assert what_was_made(streamed) == what_was_made(resident)
        assert streamed.made.placement == f"{count} of 6 blocks resident, {6 - count} streamed"

    monkeypatch.setattr(
        placement, "_fastest_first", lambda all_in, _: [replace(all_in, from_ram=(1, 2), from_files=(0, 4))]
    )
    assert what_was_made(made(None)) == what_was_made(resident)


@pytest.mark.parametrize("device", FP8_DEVICES)
def test_the_profiles_are_near_exact_and_named(device):
    made = {
        name: one_pass(h3run.Runner(TINY, device, profile=name), small(steps=50)) for name in ("exact", "fp8", "fast")
    }
    fp8, fast = (relative_error(made[name].video_latents, made["exact"].video_latents) for name in ("fp8", "fast"))
    assert 1e-3 < fp8 < 0.06 and fp8 < fast < 0.5
    described = [(it.made.evaluations, it.made.kernels["8-bit product"]) for it in made.values()]
    assert described == [(50, "off"), (50, "fp8"), (23, "fp8")]


def test_fp32_convolutions_keep_all_their_bits_and_the_callers_setting_returns(runner):
    allowed = set()
    one_pass(runner, small(), progress=lambda *_: allowed.add(torch.backends.cudnn.allow_tf32))
    assert allowed == {False} and torch.backends.cudnn.allow_tf32


def test_the_fast_profiles_schedule():
    fast = load_profile("fast")
    assert fast.evaluated_steps(50) == [*range(15), 16, 18, 20, 22, 24, 32, 40, 48]
    assert (fast.eight_bit_blocks(50), load_profile("exact").eight_bit_blocks(50)) == (range(4, 46), range(0))
    assert all(fast.evaluated_steps(steps) == list(range(steps)) for steps in range(1, 13))
    for steps in range(13, 501):
        evaluated = fast.evaluated_steps(steps)
        assert max(b - a for a, b in pairwise([*evaluated, steps])) / steps <= 8 / 50


@pytest.fixture
def card(monkeypatch):
    def pretend(capability, fa3=False):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "test card")
        monkeypatch.setattr(kernels, "has_fa3", lambda: fa3)

    return pretend


@pytest.mark.parametrize(
    ("capability", "fa3", "switched_off", "expected"),
    [
        ((9, 0), True, "", ("fa3", "fa3-fp8", "compiled")),
        ((9, 0), True, "fa3-fp8", ("fa3", "off", "compiled")),
        ((9, 0), True, "fa3, compiled", ("cudnn", "off", "eager")),
        ((9, 0), False, "", ("cudnn", "off", "compiled")),
        ((8, 9), True, "", ("flash", "off", "compiled")),
        ((10, 0), True, "", ("cudnn", "off", "compiled")),
    ],
)
def test_each_card_gets_kernels_that_it_can_run(card, monkeypatch, capability, fa3, switched_off, expected):
    card(capability, fa3)
    monkeypatch.setenv("H3RUN_DISABLE", switched_off)
    profile = load_profile("fp8")
    chosen = Kernels(hardware.choose_hardware("cuda", None, profile), profile, load_patch().rules, 128)
    assert (chosen["attention"], chosen["8-bit attention"], chosen["blocks"]) == expected


@pytest.mark.parametrize(
    ("capability", "profile", "stored", "matmuls", "attention"),
    [
        ((8, 6), "int8", None, ["int8"], ["sage"]),
        ((8, 9), "exact", None, [], []),
        ((8, 9), "fast", None, ["fp8", "int8"], ["sage"]),
        ((9, 0), "fast", torch.int8, ["int8", "fp8"], ["fa3-fp8", "sage"]),
    ],
)
def test_the_order_of_the_8_bit_forms(card, monkeypatch, capability, profile, stored, matmuls, attention):
    card(capability, fa3=True)
    monkeypatch.setattr(kernels.metadata, "version", lambda _: "2.2.0")
    profile, formats = load_profile(profile), [Format(stored)] if stored else []
    given = hardware.choose_hardware("cuda", None, profile), profile, load_patch().rules, 128, formats
    forms = Kernels(*given)._forms
    assert (forms["8-bit product"], forms["8-bit attention"]) == ([*matmuls, "off"], [*attention, "off"])
    monkeypatch.setattr(kernels.metadata, "version", lambda _: "1.0.6")
    assert "sage" not in Kernels(*given)._forms["8-bit attention"]


@pytest.mark.parametrize("profile", ["fp8", "int8"])
def test_a_layer_that_asks_for_full_precision_gets_no_8_bit_matmul(tmp_path, profile):
    def quantised(tensors):
        tensors = layouts.quantised(tensors, BLOCK_LAYERS, "float8_e4m3fn")
        mark = json.dumps({"format": "float8_e4m3fn", "full_precision_matrix_mult": True}).encode()
        return tensors | {"blocks.1.mlp.fc2.comfy_quant": torch.tensor(list(mark), dtype=torch.uint8)}

    folder = comfyui(tmp_path, transformer=quantised)
    x, outputs = torch.randn(1, 20, 1, generator=torch.Generator().manual_seed(0)), []
    for runner in (h3run.Runner(folder, "cpu", profile=name) for name in (profile, "exact")):
        one_pass(runner, small())
        blocks = runner.model.transformer.module.transformer_blocks
        inputs = (x * torch.arange(runner.model.config.ffn_dim)).sin()
        outputs.append([block.ff.net[2](inputs) for block in blocks])
    assert [ours.equal(exact) for ours, exact in zip(*outputs, strict=True)] == [False, True, False]


@pytest.mark.parametrize("stored", ["float8_e4m3fn", "nvfp4"])
def test_a_compiled_block_never_computes_on_fp8_weights(tmp_path, monkeypatch, stored):
    """Triton refuses the type before sm89."""
    users = set()

    def backend(graph, _):
        for node in graph.graph.find_nodes(op="placeholder"):
            if getattr(node.meta["example_value"], "dtype", None) == kernels.FP8:
                users.update(str(user.target) for user in node.users)
        return graph

    torch.compiler.reset()
    monkeypatch.setattr(compiling, "_compiled", lambda function, dynamic: torch.compile(function, backend=backend))
    folder = comfyui(tmp_path, transformer=lambda it: layouts.quantised(it, BLOCK_LAYERS, stored))
    compiled, eager = h3run.Runner(folder, "cpu"), h3run.Runner(folder, "cpu")
    compiled.model.kernels._forms["blocks"].insert(0, "compiled")
    assert (one_pass(compiled, small()).video_latents == one_pass(eager, small()).video_latents).all()
    assert users == {"h3run.expand.default"}


def test_a_split_blocks_graph_has_the_scales_of_fp8_attention():
    graphs, layout = [], Layout(40, (6, 30), (8,) * 7, slots=7, rows_high=2, rows_wide=3, audio_steps=37)
    routes = Routes(layout, load_patch().rules.reads, torch.device("cpu"), group=FakeGroup(0, 2))
    qkv = torch.randn(3, len(routes.group.share(layout.rows)), 4, 16, generator=torch.Generator().manual_seed(0))
    compiled = torch.compile(routes.attend, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    assert compiled(*qkv, "cpu-fp8").equal(routes.attend(*qkv, "cpu-fp8"))
    assert graphs[0].code.count("float8_e4m3fn") == 3


def test_a_host_that_pins_too_little_goes_on_unpinned_and_says_so_once(monkeypatch, caplog):
    cuda, pinned, empty = torch.device("cuda"), {}, torch.empty

    def register(address, size, flags):
        if sum(pinned.values()) + size > 100:
            return 2
        pinned[address] = size
        return 0

    def refusing(*size, pin_memory=False, **options):
        if pin_memory:
            raise torch.AcceleratorError("CUDA error: out of memory\nFor debugging consider ...")
        return empty(*size, **options)

    cudart = types.SimpleNamespace(cudaHostRegister=register, cudaHostUnregister=pinned.pop)
    monkeypatch.setattr(torch.cuda, "cudart", lambda: cudart)
    monkeypatch.setattr(torch, "ones", lambda *_, **__: refusing(pin_memory=True))
    monkeypatch.setattr(torch, "empty", refusing)
    monkeypatch.setattr(pinning, "_was_refused", False)
    blocks = [pinning.PinnedInPlace(empty(40, dtype=torch.uint8), cuda) for _ in range(5)]
    assert len(pinned) == 2 and len(pinning.read_buffer(8, cuda)) == 8
    del blocks
    assert not pinned and ["CUDA error 2" in line for line in caplog.messages] == [True]

    monkeypatch.setattr(pinning, "_was_refused", False)
    with monkeypatch.context() as switched_off:
        switched_off.setenv("H3RUN_DISABLE", "pinned")
        assert pinning.PinnedInPlace(pinning.read_buffer(8, cuda), cuda) and not pinned and len(caplog.messages) == 1
    assert [len(pinning.read_buffer(8, cuda)) for _ in range(2)] == [8, 8]
    assert len(caplog.messages) == 2 and "(CUDA error: out of memory)" in caplog.messages[1]


def test_a_card_without_fp8_is_refused_and_each_process_takes_its_own(card, monkeypatch):
    card((8, 0))
    with pytest.raises(h3run.InputError, match=r"needs FP8.*`profile` to exact"):
        hardware.choose_hardware("cuda", None, load_profile("fp8"))
    assert hardware.choose_hardware("cuda", None, load_profile("fast")).matmuls_for(load_profile("fast")) == ["int8"]
    monkeypatch.setenv("LOCAL_RANK", "1")
    chosen = hardware.choose_hardware("cuda", None, load_profile("exact"))
    assert (str(chosen.device), chosen.precision) == ("cuda:1", "bf16")
