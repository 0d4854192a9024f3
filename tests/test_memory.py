"""What is loaded, where, and when it goes."""

import gc
import json
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import psutil
import pytest
import torch
from support import (
    ON_TINY,
    TINY,
    check_without_running,
    fail_on_call,
    latents_hashes,
    one_pass,
    request_for,
    small,
    what_was_made,
    write_json,
)
from test_layouts import comfyui

import h3run
from benchmarks import layouts
from h3run.model.hardware import Hardware
from h3run.model.memory import placement, ram
from h3run.model.memory.placement import GIB, Demand, Memory, Placement
from h3run.model.memory.streaming import BlockStack
from h3run.model.weights import shards
from h3run.runner import one_pass as passes

SMALL, LARGE, HUGE = small(steps=1), small(steps=1, width=128, height=128), small(preset="back", width=640, height=640)
ALL_RESIDENT = "6 of 6 blocks resident"


@pytest.fixture
def tight(monkeypatch):
    """A runner on a card that holds all of mini for a small job, part of it for a large one, and no huge one."""
    runner = h3run.Runner("mini", "cpu")
    model, rows = runner.model, request_for(runner, LARGE).branches[0].layout.rows
    footprint = model.footprints[None] = replace(model.footprints[None], least_working=0, text_layer=GIB)
    spare = Placement(footprint, Demand(rows, 1), Memory(0, 0)).spare(Demand(rows, 1)).gpu
    card = -spare - max(footprint.blocks) // 2

    def free_memory(_):
        return Memory(card - model.transformer.device_bytes - model.vaes.device_bytes, 64 * GIB)

    monkeypatch.setattr(Hardware, "free_memory", free_memory)
    monkeypatch.setattr("h3run.model.memory.placement._SLACK_BYTES", 0)
    return runner


def placement_of(runner, timeline, path):
    return runner.generate(timeline, path).read_record().build.placement


def test_checking_or_running_a_large_job_does_not_make_later_small_ones_stream(tight, tmp_path):
    check_without_running(tight, LARGE, tmp_path / "checked.mp4")
    placements = [placement_of(tight, it, tmp_path / f"{n}.mp4") for n, it in enumerate([SMALL, LARGE, SMALL])]
    assert placements == [ALL_RESIDENT, "3 of 6 blocks resident, 3 streamed", ALL_RESIDENT]


def test_a_batch_is_placed_for_what_comes_next_unless_that_cannot_run(tight, cli, tmp_path, monkeypatch):
    monkeypatch.setattr("h3run.runner.runner.Runner", lambda *_, **__: tight)
    moves, place = [], BlockStack.place
    monkeypatch.setattr(BlockStack, "place", lambda self, *given: moves.append(self) or place(self, *given))
    timelines = {"small": SMALL, "huge": HUGE, "large": LARGE}
    result = cli("generate", *(write_json(tmp_path / f"{name}.json", it) for name, it in timelines.items()), *ON_TINY)
    assert "2 made, 0 already finished, 1 failed" in result.err
    assert "3 streamed" in json.loads((tmp_path / "small.run.json").read_text())["build"]["placement"]
    assert moves.count(tight.model.transformer.blocks) == 1


def test_a_refused_job_leaves_the_model_loaded(tight, tmp_path):
    tight.generate(SMALL, tmp_path / "a.mp4")
    with pytest.raises(h3run.RunError, match="too little GPU memory"):
        tight.generate(HUGE, tmp_path / "b.mp4")
    stages = set()
    tight.generate(SMALL, tmp_path / "c.mp4", seed=1, progress=lambda stage, *_: stages.add(stage))
    assert stages == {"denoise", "decode"}


def test_a_host_with_too_little_ram_for_the_blocks_reads_them_from_their_files(runner, monkeypatch):
    short = h3run.Runner(TINY, "cpu")
    demand = Demand(request_for(short, small()).branches[0].layout.rows, 2)
    least = Placement(short.model.footprints[None], demand, Memory(None, 0), (), (0, 1, 2), True)
    monkeypatch.setattr(Hardware, "free_memory", lambda _: Memory(None, -least.spare(demand).ram))
    made, right = one_pass(short, small()), one_pass(runner, small())
    assert made.made.placement == "0 of 3 blocks resident, 3 streamed from their files, and the decoder from its files"
    assert what_was_made(made) == what_was_made(right) and (made.frames == right.frames).all()
    assert short.model.transformer.blocks.device_bytes == 0


@pytest.mark.parametrize("stage", ["probe", "denoise"])
def test_out_of_gpu_memory_streams_more_and_tries_once_more(runner, tmp_path, monkeypatch, caplog, stage):
    right = latents_hashes(runner.generate(small(), tmp_path / "a.mp4"))
    fail_on_call(monkeypatch, passes, stage, 1, torch.OutOfMemoryError("CUDA out of memory"))
    run = h3run.Runner(TINY, "cpu").generate(small(), tmp_path / "b.mp4")
    assert latents_hashes(run) == right and run.read_record().build.placement == "0 of 3 blocks resident, 3 streamed"
    assert caplog.messages == ["out of GPU memory, so the pass starts again with fewer weights on the card"]


def test_out_of_gpu_memory_costs_text_encoder_layers_before_any_block(tmp_path, monkeypatch):
    runner = h3run.Runner(TINY, "cpu")
    runner.model.footprints[None] = replace(runner.model.footprints[None], text_layer=GIB // 32)
    fail_on_call(monkeypatch, passes, "denoise", 1, torch.OutOfMemoryError("CUDA out of memory"))
    assert placement_of(runner, small(), tmp_path) == "3 of 3 blocks resident"
    assert runner.model.text_encoder.device_bytes == 0


@pytest.fixture
def bytes_read(monkeypatch):
    """By file, since it was last cleared."""
    counts, read_into = Counter(), shards._Span.read_into

    def counting(span, buffer):
        counts[span.path.parent.name] += span.size
        return read_into(span, buffer)

    monkeypatch.setattr(shards._Span, "read_into", counting)
    return counts


@pytest.mark.parametrize("stored", ["bf16", "nvfp4"])
def test_kept_text_layers_are_not_read_again_and_change_no_bit(tmp_path, monkeypatch, bytes_read, stored):
    def quantised(tensors):
        layers = layouts.quantised(tensors, r"^model\.layers.*_proj", "nvfp4")
        return layouts.quantised(layers, "embed_tokens", "int8_tensorwise")

    folder, made, read = comfyui(tmp_path, text_encoder=quantised) if stored == "nvfp4" else TINY, set(), {}
    for layers in (0, 30, 50):
        monkeypatch.setattr(placement, "_with_text_layers", partial(replace, text_layers=layers))
        runner = h3run.Runner(folder, "cpu")
        one_pass(runner, small())
        bytes_read.clear()
        made.add(one_pass(runner, small(prompt="Another prompt.")).made.latents_sha256)
        read[layers], model = bytes_read.total(), runner.model
        assert (
            0.95 * (estimate := model.placement.text_encoder_bytes)
            <= model.text_encoder.device_bytes
            <= 1.01 * estimate
        )
    assert len(made) == 1 and read[50] == 0 < read[30] < read[0] / 2


def test_text_layers_give_way_to_a_larger_pass_and_come_back(monkeypatch):
    runner = h3run.Runner(TINY, "cpu")
    model, rows = runner.model, request_for(runner, SMALL).branches[0].layout.rows
    footprint = model.footprints[None] = replace(model.footprints[None], least_working=0)
    demand = Demand(rows + 3, 1)  # the prompts differ a little
    card = -Placement(footprint, demand, Memory(0, 0), text_layers=50).spare(demand).gpu

    def free_memory(_):
        return Memory(card - sum(it.device_bytes for it in (model.transformer, model.vaes, model.text_encoder)), GIB)

    monkeypatch.setattr(Hardware, "free_memory", free_memory)
    monkeypatch.setattr(placement, "_SLACK_BYTES", 0)
    monkeypatch.setattr(placement, "_TEXT_MARGIN_BYTES", 0)
    held = []
    for number, timeline in enumerate([SMALL, small(steps=1, width=64, height=64), SMALL]):
        one_pass(runner, timeline | {"prompt": f"A ma{'nst'[number]}."})
        held.append((model.placement.resident, len(model.text_encoder._kept)))
    assert held[0] == held[2] == (3, 50) and held[1][0] == 3 and 0 < held[1][1] < 50


def test_a_decoder_in_its_files_is_read_once_a_pass(runner, monkeypatch, bytes_read):
    timeline = small(slots=["W"] * 17, width=288, height=32, steps=1)  # three clips of two tiles
    right = one_pass(runner, timeline).frames
    monkeypatch.setattr(placement, "_fastest_first", lambda all_in, _: [replace(all_in, decoder_from_files=True)])
    one_pass(short := h3run.Runner(TINY, "cpu"), timeline)
    bytes_read.clear()
    assert (one_pass(short, timeline).frames == right).all()
    assert bytes_read == {"vae": short.model.footprints[None].decoder}


def test_out_of_gpu_memory_twice_is_a_failure(tmp_path, monkeypatch):
    for _ in range(2):
        fail_on_call(monkeypatch, passes, "denoise", 1, torch.OutOfMemoryError("CUDA out of memory"))
    with pytest.raises(h3run.RunError, match="out of GPU memory"):
        h3run.Runner(TINY, "cpu").generate(small(), tmp_path)


def test_unloading_frees_every_weight_and_the_next_video_is_the_same():
    runner = h3run.Runner(TINY, "cpu", resident_blocks=1)
    before, model = what_was_made(one_pass(runner, small())), runner.model
    modules = model.transformer.module, model.vaes.video, model.vaes.audio
    weights = [weakref.ref(weight) for module in modules for weight in module.parameters()]
    del modules
    runner.unload()
    gc.collect()
    assert weights and not any(weight() is not None for weight in weights)
    assert model.transformer.device_bytes == model.transformer.blocks.ram_bytes == model.vaes.device_bytes == 0
    assert what_was_made(one_pass(runner, small())) == before


@pytest.mark.usefixtures("no_measuring")
def test_an_experiment_holds_one_model_at_a_time(cli, monkeypatch):
    models, make_pass = set(), passes.make_pass

    def watching(model, **arguments):
        models.add(model)
        assert [other for other in models if other.transformer.device_bytes] == [model]
        return make_pass(model, **arguments)

    monkeypatch.setattr("h3run.runner.chain.make_pass", watching)
    flags = ["--first-frame", SMALL["first_frame"], "--scene-prompt", "A man.", "--width", 32, "--height", 32]
    assert cli("experiment", "profiles", *flags, "--steps", 1, "--seed", 0, *ON_TINY).code == 0 and len(models) > 2


@pytest.mark.gpu
def test_unloading_gives_back_the_card_and_the_pinned_ram():
    runner = h3run.Runner("mini", "cuda", resident_blocks=1)
    one_pass(runner, small())
    held, loaded = runner.model.transformer.device_bytes, torch.cuda.memory_allocated()
    runner.unload()
    assert torch.cuda.memory_allocated() <= loaded - held
    assert torch.cuda.host_memory_stats()["allocated_bytes.current"] == 0


@pytest.mark.parametrize("share", [True, False], ids=["one runner", "a runner each"])
def test_threads_get_the_results_of_one(runner, tmp_path, share):
    shared = h3run.Runner(TINY, "cpu", resident_blocks=0)

    def made(seed):
        mine = shared if share else h3run.Runner(TINY, "cpu", resident_blocks=0)
        return latents_hashes(mine.generate(small(seed=seed, steps=6), tmp_path / f"{seed}.mp4"))

    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(made, range(4)))
    assert together == [[one_pass(runner, small(seed=seed, steps=6)).made.latents_sha256] for seed in range(4)]


V1 = f"hierarchical_memory_limit {8 * GIB}\ntotal_rss {GIB}\ntotal_shmem {GIB}\ntotal_cache {5 * GIB}\n"
V2 = f"anon {GIB}\nshmem {GIB}\nfile {5 * GIB}\n"


def v2(folder, most="max", high="max"):
    return {f"{folder}/memory.stat": V2, f"{folder}/memory.max": f"{most}\n", f"{folder}/memory.high": f"{high}\n"}


@pytest.mark.parametrize(
    ("own", "files", "free_gib"),
    [
        ("0::/", v2(".", 8 * GIB), 6),
        ("0::/slurm/job_7/step_0", {"memory.stat": V2} | v2("slurm/job_7", 8 * GIB) | v2("slurm/job_7/step_0"), 6),
        ("0::/user.slice/run.scope", v2("user.slice", 64 * GIB) | v2("user.slice/run.scope", high=8 * GIB), 6),
        ("5:cpu,cpuacct:/\n4:memory:/slurm/job_7\n0::/", {"memory/slurm/job_7/memory.stat": V1}, 6),
        ("4:memory:/docker/0123", {"memory/memory.stat": V1}, 6),
        ("0::/user.slice", v2("user.slice") | v2("other.slice", 8 * GIB), 500),
    ],
    ids=["Docker", "Slurm", "systemd", "Slurm v1", "Docker v1", "no limit"],
)
def test_free_ram_respects_every_cgroup_around_the_process(tmp_path, monkeypatch, own, files, free_gib):
    for name, text in (files | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(ram, "_CGROUPS", tmp_path)
    monkeypatch.setattr(ram, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=500 * GIB))
    assert ram.free_ram_bytes() == free_gib * GIB


def test_processes_on_a_node_share_its_ram_and_a_user_may_limit_it(monkeypatch):
    alone, held = ram.free_ram_bytes(), psutil.Process().memory_full_info().pss
    with monkeypatch.context() as limited:
        limited.setenv("H3RUN_RAM_GIB", str(held / GIB + 0.5))
        assert ram.free_ram_bytes() == pytest.approx(GIB / 2, rel=0.1)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    assert ram.free_ram_bytes() < alone / 4
