import hashlib
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from diffusers.models.transformers.transformer_minimax_h3 import MiniMaxH3AttnProcessor
from support import TINY, latents_hashes, names_in, one_pass, relative_error, small

import h3run
from h3run.model import sequence
from h3run.routing import attention, kernels, merge
from h3run.routing import probe as probe_module
from h3run.routing.attention import Routes, strided_as_in_a_block
from h3run.routing.kernels import MASKED, has_fa3
from h3run.routing.layout import Layout
from h3run.routing.patch import Patch, load_patch
from h3run.routing.probe import probe

PATCH = load_patch()
RULES, CPU = PATCH.rules, torch.device("cpu")
LAYOUT = Layout(11, (2, 6), (8, 9, 12, 8, 18, 8, 10), slots=7, rows_high=2, rows_wide=3, audio_steps=37)


def random_layout(seed):
    draw = random.Random(seed).randint
    slots = 5 * draw(0, 3) + 2
    clauses = tuple(draw(1, 40) for _ in range(slots))
    return Layout(draw(5, 70), (1, 4), clauses, slots, draw(1, 7), draw(1, 9), draw(1, 40))


def written_out_mask(layout):
    """Single-Egress in upstream's order, from its description and not from the patch file."""
    rows = [("static", None)] * layout.head_rows
    rows += [("clause", slot) for slot, count in enumerate(layout.clause_rows) for _ in range(count)]
    rows += [("static", None)] * (layout.slot_rows + layout.audio_rows)
    rows += [("video", slot) for slot in range(layout.slots) for _ in range(layout.slot_rows)]
    return np.array(
        [[key == "static" or "clause" not in (reader, key) or j == k for key, j in rows] for reader, k in rows]
    )


def textbook_attention(q, k, v, layout):
    order = layout.engine_order()
    mask = torch.from_numpy(written_out_mask(layout)[order][:, order]).to(q.device)
    scores = torch.einsum("qhd,khd->hqk", q.double(), k.double()) / q.shape[-1] ** 0.5
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~mask, -torch.inf).softmax(-1), v.double()).flatten(1)


def random_qkv(layout, seed, dim=16):
    return torch.randn(layout.rows, 3, 2, dim, generator=torch.Generator().manual_seed(seed)) * 1.5


@pytest.mark.parametrize("seed", range(12))
def test_both_paths_and_the_hash_agree_with_the_written_out_mask(seed, monkeypatch):
    monkeypatch.setattr(attention, "_MASK_ELEMENTS", 20_000)
    layout = random_layout(seed)
    qkv = random_qkv(layout, seed).unbind(1)
    for kernel, merging, spare in (
        ("cpu", "batched", 0),
        ("cpu", "batched", 8),
        ("cpu", "plain", 8),
        (MASKED, "plain", 8),
    ):
        ours = Routes(layout, RULES.reads, CPU, merging).attend(*qkv, kernel, spare)
        assert ours.shape[1] == 32 + spare and relative_error(ours[:, :32], textbook_attention(*qkv, layout)) < 1e-5
    assert layout.mask_sha256(RULES.reads) == hashlib.sha256(np.packbits(written_out_mask(layout), axis=1)).hexdigest()


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(("kernel", "tolerance"), [("flash", 1e-2), ("cudnn", 1e-2), ("fa3", 1e-2), ("fa3-fp8", 0.15)])
def test_gpu_kernels_agree_with_the_written_out_mask(kernel, tolerance, seed):
    if kernel.startswith("fa3") and not (has_fa3() and torch.cuda.get_device_capability()[0] == 9):
        pytest.skip("needs fa3-fwd and a Hopper card")
    layout = random_layout(seed)
    qkv = random_qkv(layout, seed, 128).to("cuda", torch.bfloat16).unbind(1)
    for merging in ("triton", "plain"):
        ours = Routes(layout, RULES.reads, torch.device("cuda"), merging).attend(*qkv, kernel, 64)[:, :-64]
        assert relative_error(ours, textbook_attention(*qkv, layout)) < tolerance


@pytest.mark.parametrize(("rows", "stride"), [(99_864, 21_504), (99_865, 7168)])
@pytest.mark.parametrize("path", ["masked", "cudnn"])
def test_no_offset_into_v_overflows_int32(monkeypatch, path, rows, stride):
    seen = []

    def operator(q, k, v, *_):
        seen.append(v.stride(2))
        return q if path == "masked" else (q, q[..., 0])

    monkeypatch.setattr(kernels, "scaled_dot_product_attention", operator)
    q = torch.empty(rows, 56, 128, device="meta")
    (kernels.plain_attention if path == "masked" else kernels._aten(operator))(q, q, strided_as_in_a_block(q))
    assert seen == [stride]


@pytest.mark.gpu
def test_the_masked_path_is_right_on_a_sequence_past_int32():
    q, k = (torch.zeros(rows, 56, 128, device="cuda", dtype=torch.bfloat16) for rows in (8, 101_000))
    v = strided_as_in_a_block(k)
    v[-500:] = 1
    mask = torch.arange(len(k), device="cuda").expand(8, -1) >= len(k) - 1000
    assert kernels.plain_attention(q, k, v, mask).float().sub(0.5).abs().max() < 0.01


def test_the_check_the_probe_and_the_blocks_give_the_kernel_the_same_strides(monkeypatch):
    strides, sound = {}, kernels.KERNELS["cpu"]
    stages = ["start"]

    def watching(q, k, v):
        strides.setdefault(stages[-1], set()).add((q.stride(), k.stride(), v.stride()))
        return sound(q, k, v)

    monkeypatch.setitem(kernels.KERNELS, "cpu", watching)
    one_pass(h3run.Runner(TINY, "cpu"), small(), progress=lambda stage, *_: stages.append(stage))
    # The probe comes after the text encoder's last report.
    assert list(strides) == ["check kernels", "encode text", "denoise"]
    assert set().union(*strides.values()) == {((256, 128, 1), (256, 128, 1), (768, 128, 1))}


@pytest.fixture
def transformer():
    one_pass(runner := h3run.Runner(TINY, "cpu"), small(steps=1))
    with torch.no_grad():
        yield runner.model.transformer.module


def test_the_probe_passes_sound_routing_even_with_more_groups_than_channels(transformer):
    many = replace(LAYOUT, slots=142, clause_rows=(8, 9) * 71, rows_high=1, rows_wide=1)
    for layout in (LAYOUT, many):
        seen = probe(transformer, Routes(layout, RULES.reads, CPU), layout, RULES)
        assert (seen.kernels, seen.blocks, seen.refiner) == (["cpu"], 3, "apart")
        # Each clause is closed to three static groups, and to the other slots' clauses, and video both ways.
        assert seen.closed_routes == layout.slots * (3 + 3 * (layout.slots - 1))
    last_two_swapped = Routes(replace(many, clause_rows=(*many.clause_rows[:-2], 9, 8)), RULES.reads, CPU)
    with pytest.raises(h3run.RunError, match="probe failed"):
        probe(transformer, last_two_swapped, many, RULES)


def test_the_probe_refuses_a_last_frame_that_is_routed_as_part_of_a_slot(transformer):
    layout = replace(LAYOUT, last_vision_rows=(0, 1))
    routes = Routes(layout, RULES.reads, CPU)
    assert probe(transformer, routes, layout, RULES).closed_routes == layout.slots * (4 + 3 * (layout.slots - 1))
    bounds = routes.own_slot_reads[0].bounds.tolist()
    readers, keys = [range(*pair[:2]) for pair in bounds], [range(*pair[2:]) for pair in bounds]
    last_frame = range(layout.head_rows + layout.slot_rows, layout.head_rows + layout.image_rows)
    routes.own_slot_reads[0] = merge.Reads([last_frame, *readers], [keys[-1], *keys], CPU)
    with pytest.raises(h3run.RunError, match="the last frame should give"):
        probe(transformer, routes, layout, RULES)


def test_the_probe_refuses_no_mask(transformer):
    with pytest.raises(h3run.RunError, match="the head should give"):
        probe(transformer, None, LAYOUT, RULES)


def test_the_probe_refuses_a_missed_block(transformer):
    transformer.transformer_blocks[1].attn.set_processor(MiniMaxH3AttnProcessor())
    with pytest.raises(h3run.RunError, match="block 1 does not have"):
        probe(transformer, Routes(LAYOUT, RULES.reads, CPU), LAYOUT, RULES)


@pytest.mark.parametrize("shift", ["a slot", "a row"])
def test_the_probe_refuses_clauses_that_are_off_by_one(transformer, shift):
    routes = Routes(LAYOUT, RULES.reads, CPU)
    bounds = routes.own_slot_reads[0].bounds.tolist()
    readers, keys = [range(*pair[:2]) for pair in bounds], [range(*pair[2:]) for pair in bounds]
    keys = keys[1:] + keys[:1] if shift == "a slot" else [*keys[:4], keys[4][:-1], *keys[5:]]
    routes.own_slot_reads[0] = merge.Reads(readers, keys, CPU)
    with pytest.raises(h3run.RunError, match=r"video slot \d should give"):
        probe(transformer, routes, LAYOUT, RULES)


def test_the_probe_refuses_a_refiner_that_is_not_split(transformer, monkeypatch):
    refine, together = probe_module.refine, RULES.model_copy(update={"refiner": "together"})
    monkeypatch.setattr(probe_module, "refine", lambda model, texts, _: refine(model, texts, together))
    with pytest.raises(h3run.RunError, match="apart, but ran them together"):
        probe(transformer, Routes(LAYOUT, RULES.reads, CPU), LAYOUT, RULES)


@pytest.mark.parametrize("second", [["W"] * 6 + ["W+A+J"], ["W"] * 7], ids=["as many rows", "fewer rows"])
def test_a_run_with_the_previous_timelines_mask_is_refused(runner, monkeypatch, tmp_path, second):
    made = []
    monkeypatch.setattr(sequence, "Routes", lambda *arguments: made.append(Routes(*arguments)) or made[0])
    runner.generate(small(slots=["W+A+J"] + ["W"] * 6), tmp_path / "first/a.mp4")
    with pytest.raises(h3run.RunError, match="probe failed"):
        runner.generate(small(slots=second), tmp_path / "second/b.mp4")
    assert names_in(tmp_path / "second") == ["b.run.json"]


@pytest.mark.parametrize("profile", ["exact", "fp8"])
def test_a_leak_too_small_for_the_check_at_load_still_stops_the_run(monkeypatch, tmp_path, profile):
    attend = Routes.attend_own_heads
    monkeypatch.setattr(Routes, "attend_own_heads", lambda *arguments: attend(*arguments) + 1e-6)
    with pytest.raises(h3run.RunError, match=r"probe failed.*should give clause 0 0.000%"):
        h3run.Runner(TINY, "cpu", profile=profile).generate(small(), tmp_path)
    assert names_in(tmp_path) == ["generated.run.json"]


@pytest.mark.parametrize(
    ("before", "after", "kernel"),
    [
        ('clause = "none"', 'clause = "all"', MASKED),
        ('refiner = "apart"', 'refiner = "together"', "cpu"),
        ('clause_time = "slot"', 'clause_time = "text"', "cpu"),
    ],
)
def test_every_part_of_the_patch_file_is_applied(runner, tmp_path, before, after, kernel):
    (tmp_path / "own.toml").write_text(PATCH.text.replace(before, after))
    usual = runner.generate(small(), tmp_path / "a.mp4")
    changed = h3run.Runner(TINY, "cpu", patch=tmp_path / "own.toml").generate(small(), tmp_path / "b.mp4")
    assert latents_hashes(changed) != latents_hashes(usual)
    assert changed.read_record().build.attention_kernel == kernel
    assert (changed.read_record().mask_sha256 == usual.read_record().mask_sha256) == (kernel == "cpu")


def test_a_patch_saved_on_windows_is_the_same_patch(tmp_path):
    (tmp_path / "own.toml").write_bytes(PATCH.text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert load_patch(tmp_path / "own.toml").sha256 == PATCH.sha256


def test_a_patch_that_cannot_be_computed_is_refused():
    with pytest.raises(h3run.InputError, match="no slot of their own"):
        Patch.parse("own", PATCH.text.replace('clause = "none"', 'clause = "own"'))
