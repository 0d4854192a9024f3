import json
from functools import cache

import pytest
import torch
from support import ON_MINI, small, write_json

from h3run.machine import bench, capacity, doctor
from h3run.model.hardware import Hardware
from h3run.model.memory.placement import Memory
from h3run.model.profiles import load_profile
from h3run.routing import kernels

QUICK = ("--num-frames", 22, "--steps", 4)
FULL_SIZE_FOOTPRINT = cache(capacity.full_size_footprint)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("flex", [False, True])
def test_bench_times_the_same_computation_as_its_baseline(cli, monkeypatch, flex):
    baseline = bench.Baseline
    monkeypatch.setattr(bench, "Baseline", lambda *arguments: baseline(*arguments[:-1], flex))
    result = cli("bench", *QUICK, "--device", "cpu", "--cfg-scale", 2, "--varied-clauses", "--json").json
    assert list(result["step_seconds"]) == ["baseline", "exact", "fp8", "int8", "fast"]
    assert result["methods"]["exact"]["velocity_error"] < 1e-5 < result["methods"]["fp8"]["velocity_error"] < 0.2


def test_bench_takes_the_compact_formats_and_a_lora_of_turbos_shape(cli):
    flags = ("--num-frames", 22, "--width", 32, "--height", 32, "--device", "cpu", "--lora", "turbo", "--json")
    turbo = cli("bench", *flags, "--methods", "baseline,exact").json
    assert turbo["steps"] == 8 and turbo["methods"]["exact"]["velocity_error"] < 1e-5
    compact = cli("bench", *flags, "--steps", 1, "--model", "compact", "--methods", "baseline,exact,int8").json
    assert list(compact["skipped"]) == ["baseline"] and 0 < compact["methods"]["int8"]["velocity_error"] < 0.05


def test_bench_for_people_and_its_default_rows(cli):
    text = cli("bench", "--device", "cpu", "--methods", "exact", "--steps", 1, "--width", 32, "--height", 32).out
    assert "step, s" in text and "say nothing about H3-World" in text
    # The recipe's 15,946 rows, with one row in place of 390 for the picture, the first frame and each slot.
    assert f"{15_946 - 39 * 389:,} rows" in text


@pytest.mark.gpu
def test_bench_on_a_gpu(cli):
    result = cli("bench", *QUICK, "--small", "--methods", "baseline,exact", "--json").json
    assert result["methods"]["baseline"]["kernel"] == "flex" and result["methods"]["exact"]["velocity_error"] < 4e-2


def findings(result):
    return {check["name"]: (check["status"], check["detail"]) for check in json.loads(result.out)["checks"]}


def test_doctor_passes_for_mini(cli):
    result = cli("doctor", *ON_MINI, "--rehash", "--json")
    assert result.code == 0 and "hashed afresh" in findings(result)["weights"][1]


def test_doctor_says_what_to_do_for_the_real_model(cli, monkeypatch):
    monkeypatch.setattr(doctor.shutil, "which", lambda _: None)
    monkeypatch.setattr(capacity, "free_disk_bytes", lambda _: 10**12)
    result = cli("doctor", "--device", "cpu", "--json")
    failed = {name: detail for name, (status, detail) in findings(result).items() if status == "fail"}
    assert result.code == 1 and failed.keys() == {"driver", "GPU", "compiler", "weights"}
    assert (
        "--gpus all" in failed["driver"] and "h3run download" in failed["weights"] and "install" in failed["compiler"]
    )


@pytest.mark.parametrize(("driver", "status"), [("570.86.15", "fail"), ("580.65.06", "ok")])
def test_an_old_driver_is_named_with_the_command_for_cuda_12(cli, tmp_path, monkeypatch, driver, status):
    (tool := tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho {driver}\n")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)  # which needs no working CUDA
    found, timeline = findings(cli("doctor", "--json"))["driver"], write_json(tmp_path / "t.json", small())
    messages = [found[1], cli("generate", timeline).err, cli("generate", timeline, "--device", "cuda").err]
    assert found[0] == status
    assert [("needs 580" in it and "pip install torch==2.11.0+cu128" in it) for it in messages] == [
        status == "fail"
    ] * 3


def test_doctor_sees_a_wrong_scale_which_the_probe_cannot(cli, monkeypatch):
    sound = kernels.KERNELS["cpu"]
    monkeypatch.setitem(kernels.KERNELS, "cpu", lambda q, k, v: sound(q * 1.1, k, v))
    found = findings(cli("doctor", *ON_MINI, "--json"))
    assert found["kernel"][0] == "warn" and "cpu failed its check" in found["kernel"][1]


def test_bench_goes_on_past_a_method_that_fails(cli, monkeypatch):
    monkeypatch.setattr(bench, "Baseline", lambda *_: 1 / 0)
    result = cli("bench", *QUICK, "--device", "cpu", "--methods", "baseline,exact", "--json")
    printed = json.loads(result.out)
    assert (
        result.code == 1
        and "ZeroDivisionError" in printed["failed"]["baseline"]
        and list(printed["methods"]) == ["exact"]
    )


@pytest.mark.parametrize(
    ("gpu_gib", "ram_gib", "disk_gb", "chosen"),
    [
        (78, 64, 500, "the pinned"),
        (22, 60, 500, "the pinned"),
        (22, 28, 500, "compact"),
        (78, 64, 69, "compact"),
        (6, 64, 500, "neither"),
    ],
)
def test_doctor_chooses_a_model_before_any_download(monkeypatch, gpu_gib, ram_gib, disk_gb, chosen):
    monkeypatch.setattr(capacity, "free_disk_bytes", lambda _: disk_gb * 10**9)
    monkeypatch.setattr(capacity, "full_size_footprint", FULL_SIZE_FOOTPRINT)
    card, memory = Hardware(torch.device("cuda"), "bf16"), Memory(gpu_gib * 2**30, ram_gib * 2**30)
    monkeypatch.setattr(Hardware, "matmuls_for", lambda *_: [])
    pinned, compact = (capacity.capacity(model, card, load_profile("exact"), memory) for model in (None, "compact"))
    assert capacity.choice(pinned, compact)[1].startswith(chosen)
    assert str(pinned).startswith("135.0 GB is still") and str(compact).startswith("42.5 GB is still")
