"""One run on several processes. All but one test use CPU processes, on gloo."""

import json
import os
import signal
import subprocess
import threading
import time
from contextlib import nullcontext

import psutil
import pytest
import torch
from safetensors.torch import load_file
from support import (
    CASES,
    ON_TINY,
    ROOT,
    TINY,
    TORCHRUN,
    command,
    relative_error,
    run_process,
    segments,
    small,
    write_json,
)

from h3run.errors import GroupBroken, InputError
from h3run.model.hardware import Hardware
from h3run.parallel import links
from h3run.parallel.group import Group
from h3run.parallel.processes import is_gone


def under_torchrun(processes, scenario, folder):
    line = [*TORCHRUN, "--nproc-per-node", processes, ROOT / "tests/split.py", scenario, folder]
    return run_process(line, env=os.environ | {"OMP_NUM_THREADS": "1"}).json


@pytest.mark.slow
def test_two_processes_compute_what_upstream_computes_and_stay_in_step(tmp_path):
    found = under_torchrun(2, "two", tmp_path)
    assert len(found["errors"]) == 8 and max(found["errors"].values()) < 3e-4 and found["processes"] == 2
    assert found["cancelled"].startswith("Cancelled") and "not finite" in found["not finite"]
    alone, together = found["read for a first pass"]
    assert together == alone and found["read for a new prompt"] == 0
    assert found["streamed RAM"] == pytest.approx([1, 1], abs=0.05)
    assert "called Group.from_each while the others" in found["call out of step"]
    assert "other values than they were sent" in found["zeros"] and "NCCL_P2P_DISABLE=1" in found["zeros"]
    assert found["merge"] == "plain" and "the routing probe failed" in found["wrong exchange"]


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA cards")
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 3e-4), ("bf16", 4e-2)])
def test_two_cards_compute_what_upstream_computes(tmp_path, precision, tolerance):
    flags = ["--model", TINY, "--gpus", 2, "--precision", precision, "--save-latents", "--json"]
    assert run_process(command("generate", CASES / "guided.json", *flags), cwd=tmp_path).json
    ours, theirs = load_file(tmp_path / "generated.latents.safetensors"), load_file(CASES / "guided.safetensors")
    assert max(relative_error(ours[part], theirs[part]) for part in ("video", "audio")) < tolerance


@pytest.mark.parametrize("processes", [3, 4])
@pytest.mark.slow
def test_uneven_heads_and_rows_give_what_one_process_gives(tmp_path, processes):
    found = under_torchrun(processes, "uneven", tmp_path)
    assert any(case["rows"] % processes for case in found.values())
    assert found["5 heads, fp8"]["kernels"] == ["cpu-fp8"]
    for case in found.values():
        assert case["latents"] < 1e-5 and case["frames"] <= 1


@pytest.mark.parametrize(("count", "processes"), [(56, 8), (56, 3), (2, 4), (15_946, 8)])
def test_shares_tile_and_the_leads_is_a_largest(count, processes):
    shares = Group(0, processes).shares(count)
    assert [index for share in shares for index in share] == list(range(count))
    assert len(shares[0]) == max(map(len, shares)) <= min(map(len, shares)) + 1


@pytest.mark.parametrize(
    ("victim", "number", "code", "words"),
    [
        ("1", signal.SIGKILL, 1, "error: process 1 was killed by SIGKILL"),
        ("launcher", signal.SIGTERM, 143, "stopped. What had finished is kept"),
    ],
)
@pytest.mark.slow
def test_when_one_process_ends_all_do_and_finished_passes_stay(tmp_path, victim, number, code, words):
    write_json(tmp_path / "t.json", small(**segments((0, 60, "W")), steps=1))
    line = command("generate", "t.json", *ON_TINY, "--gpus", 2)
    with subprocess.Popen(line, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as launcher:
        while not list(tmp_path.glob(".generated.partial/passes/*.safetensors")):
            assert launcher.poll() is None
            time.sleep(0.05)
        processes = {it.environ()["RANK"]: it for it in psutil.Process(launcher.pid).children()}
        everyone = [*processes.values(), psutil.Process(launcher.pid)]
        listening = [it.laddr.ip for one in everyone for it in one.net_connections() if it.status == "LISTEN"]
        processes.get(victim, launcher).send_signal(number)
        said = launcher.communicate(timeout=20)[1]
    assert launcher.returncode == code and said.splitlines()[-1].startswith(words)
    assert said.count("error") + said.count("stopped. What") == 1 and "Traceback" not in said
    assert set(listening) <= {"127.0.0.1", "::1"} and all(is_gone(it.pid) for it in processes.values())
    assert list(tmp_path.glob(".generated.partial/passes/*.safetensors"))


def test_a_lone_run_beside_idle_cards_tells_of_the_flag(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    assert Hardware(torch.device("cuda"), "bf16").idle_cards == 7
    monkeypatch.setattr(Hardware, "idle_cards", 7)
    assert "--gpus 8 would split" in cli("generate", write_json(tmp_path / "t.json", small()), *ON_TINY).err
    assert "--gpus must be from 1" in cli("generate", "t.json", "--gpus", 0).err


def test_a_link_that_hangs_is_given_up(monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(Group, "exchange", lambda *_: released.wait())
    monkeypatch.setattr(links, "_SECONDS_TO_ANSWER", 0.05)
    with pytest.raises(GroupBroken, match=r"did not answer.*NCCL_P2P_DISABLE=1"):
        links.check_links(Group(0, 2), torch.device("cpu"))
    released.set()


@pytest.mark.parametrize(
    ("free_mib", "has_peer_access", "is_refused"), [(64, False, True), (64, True, False), (1000, False, False)]
)
def test_cards_without_peer_access_need_shared_memory(monkeypatch, free_mib, has_peer_access, is_refused):
    monkeypatch.setattr(links, "free_disk_bytes", lambda _: free_mib * 2**20)
    monkeypatch.setattr(torch.cuda, "can_device_access_peer", lambda a, b: has_peer_access or {a, b} != {0, 7})
    with pytest.raises(InputError, match="--shm-size 8g") if is_refused else nullcontext():
        links.require_shared_memory(list(range(8)))


@pytest.mark.slow
def test_doctor_tries_every_card_at_once(cli, monkeypatch):
    monkeypatch.setattr(Hardware, "idle_cards", 1)
    checks = {it["name"]: it for it in cli("doctor", "--model", "mini", "--device", "cpu", "--json").json["checks"]}
    assert checks["several cards"]["status"] == "ok" and "2" in checks["several cards"]["detail"]


@pytest.mark.slow
def test_bench_runs_on_two_processes_with_its_default_methods():
    printed = run_process(command("bench", "--gpus", 2, "--small", "--num-frames", 22, "--steps", 1, "--json")).json
    assert list(printed["methods"]) == ["baseline", "exact", "fp8", "int8", "fast"] and printed["processes"] == 2


@pytest.mark.slow
def test_the_commands_that_make_videos_run_on_two_processes_with_their_defaults(tmp_path):
    def split(*arguments):
        done = run_process(command(*arguments, "--gpus", 2), cwd=tmp_path)
        assert done.code == 0, done.err
        return done.out

    split("generate", write_json(tmp_path / "t.json", small()), "--model", TINY, "--out", "a.mp4")
    split("extend", "a.mp4", "--at", 0.5, "--out", "b.mp4")
    assert json.loads(split("replay", "b.mp4", "--out", "c.mp4", "--json"))["identical"]
    scene = ["--first-frame", CASES / "wide.png", "--scene-prompt", "A man.", "--width", 32, "--height", 32]
    split("experiment", "pan-reversal", *scene, "--steps", 1, "--seed", 0, "--model", TINY, "--out", "experiment")
    records = [json.loads(path.read_text()) for path in tmp_path.rglob("*.run.json")]
    assert len(records) > 4 and {record["build"]["processes"] for record in records} == {2}
