"""One run at a time makes a video, on any mount and whatever becomes of the others."""

import errno
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from support import ON_TINY, names_in, small, write_json

import h3run
from h3run import leases
from h3run.files import write_whole
from h3run.outputs import workspace
from h3run.outputs.workspace import Workspace
from h3run.record.run_files import RunFiles
from h3run.runner import one_pass

ANOTHER_NODES = f".h3run-{'0' * 32}-{os.getpid()}-1-1"
FINISHED = ["v.first-frame.png", "v.mp4", "v.run.json"]


@pytest.fixture(autouse=True)
def quick_leases(monkeypatch):
    monkeypatch.setattr(leases, "RENEWAL_SECONDS", 0.01)
    monkeypatch.setattr(leases, "EXPIRY_SECONDS", 0.2)


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK])
def test_a_run_needs_no_file_locks(runner, tmp_path, monkeypatch, caching, number):
    def refuse(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", refuse)
    runs = [runner.generate(small(), tmp_path / name) for name in ("a.mp4", "b.mp4")]
    assert [(run.status, run.reused_passes) for run in runs] == [("ok", 0), ("ok", 1)]


@pytest.mark.parametrize("age", [0.05, 3600, -3600])
def test_the_claim_of_a_job_that_was_killed_on_another_node_expires(cli, runner, tmp_path, age):
    (claim := tmp_path / ".v.partial" / ANOTHER_NODES).mkdir(parents=True)
    (claim / "video.mp4").write_text("half")
    os.utime(claim, (time.time() - age,) * 2)
    result = cli("generate", write_json(tmp_path / "t.json", small()), *ON_TINY, "--out", "v.mp4")
    assert result.code == 0 and "gone quiet" in result.err and names_in(tmp_path) == ["t.json", *FINISHED]


@pytest.mark.parametrize("clock_error", [0, 3600, -3600])
def test_a_live_claim_on_another_node_holds_whatever_its_clock_says(runner, tmp_path, monkeypatch, clock_error):
    monkeypatch.setattr(leases, "RENEWAL_SECONDS", 0.2)
    monkeypatch.setattr(leases, "EXPIRY_SECONDS", 2)
    utime = os.utime
    monkeypatch.setattr(os, "utime", lambda path: utime(path, (time.time() + clock_error,) * 2))
    with leases.leased(tmp_path / ".v.partial" / ANOTHER_NODES) as claim:
        os.utime(claim)
        with (
            pytest.raises(h3run.Busy, match="another run is making"),
            Workspace(RunFiles(tmp_path / "v.mp4")).claimed(),
        ):
            pass
        assert claim.exists()


@pytest.mark.parametrize(("owner", "name"), [(one_pass, "denoise"), (Workspace, "publish"), (workspace, "move_whole")])
def test_a_run_that_stalls_and_loses_its_claim_says_so_and_changes_nothing(
    runner, tmp_path, monkeypatch, caplog, owner, name
):
    theirs = runner.generate(small(seed=1), tmp_path / "theirs/v.mp4", save_latents=True).video.parent
    out, original = tmp_path / "out", getattr(owner, name)

    def taken_over(*arguments):
        for claim in leases.leases_in(out / ".v.partial"):
            shutil.rmtree(claim)
        shutil.copytree(theirs, out, dirs_exist_ok=True)
        return original(*arguments)

    monkeypatch.setattr(owner, name, taken_over)
    with pytest.raises(h3run.Busy, match="lost its claim"):
        runner.generate(small(), out / "v.mp4", overwrite=True)
    assert "another took over" in caplog.text  # a batch goes on, and does not show the error
    assert {it.name: it.read_bytes() for it in out.glob("v.*")} == {it.name: it.read_bytes() for it in theirs.iterdir()}


def test_of_runs_that_come_at_once_only_one_holds_the_video(tmp_path):
    inside, crowds = [], []

    def contend(_):
        with suppress(h3run.Busy), Workspace(RunFiles(tmp_path / "v.mp4")).claimed():
            inside.append(1)
            time.sleep(0.002)
            crowds.append(len(inside))
            inside.pop()

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(contend, range(400)))
    assert set(crowds) == {1} and names_in(tmp_path) == []


def test_another_nodes_scratch_folder_goes_only_when_it_is_a_day_old(tmp_path):
    (scratch := tmp_path / ANOTHER_NODES).mkdir()
    for hours, stays in [(1, True), (25, False)]:
        os.utime(scratch, (time.time() - hours * 3600,) * 2)
        write_whole(tmp_path / "a", "")
        assert scratch.exists() == stays


def test_a_users_files_in_a_folder_with_the_workspaces_name_stay(runner, tmp_path):
    theirs = [write_json(tmp_path / ".v.partial" / name, {}) for name in ("passes/a.json", "staged/a.json", "a.json")]
    runner.generate(small(), tmp_path / "v.mp4")
    assert set(tmp_path.glob(".v.partial/**/*.*")) == set(theirs)
