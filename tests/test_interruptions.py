"""Whatever goes wrong: a clear message, no partial file under a final name, and earlier results intact."""

import errno
import signal
import sys
from pathlib import Path
from threading import Event

import pytest
from support import ON_TINY, command, fail_on_call, latents_hashes, names_in, run_process, segments, small, write_json

import h3run
from h3run.record import outputs
from h3run.record.outputs import RunFiles
from h3run.runner import one_pass, store

LONG = small(**segments((0, 3, "W"), (3, 7, "J")), steps=1)

# Runs the command, and signals itself on the n-th call of a function.
SIGNALLED = """
import os, pkgutil, sys
from h3run.cli import main

owner, name, call, number = sys.argv[1:5]
del sys.argv[1:5]
owner, calls = pkgutil.resolve_name(owner), []
original = getattr(owner, name)

def signalling(*arguments):
    calls.append(1)
    if len(calls) == int(call):
        os.kill(os.getpid(), int(number))
    return original(*arguments)

setattr(owner, name, signalling)
main()
"""


@pytest.fixture
def earlier(runner, tmp_path):
    """The files of a finished run, at the path that the test's run will try to replace."""
    runner.generate(small(), tmp_path / "out/v.mp4")
    return visible(tmp_path / "out")


def visible(folder):
    return {path.name: path.read_bytes() for path in folder.glob("[!.]*")}


@pytest.mark.parametrize(
    ("where", "number", "passes_left"),
    [
        (("h3run.runner.one_pass", "denoise", 2), signal.SIGKILL, 1),
        (("h3run.runner.one_pass", "denoise", 2), signal.SIGINT, 1),
        (("h3run.model.vaes", "_bytes", 11), signal.SIGTERM, 1),
        (("h3run.runner.runner", "file_sha256", 1), signal.SIGKILL, 0),
    ],
    ids=["killed sampling", "Ctrl-C", "docker stop while decoding", "killed writing"],
)
def test_a_stopped_run_goes_on_from_its_last_finished_pass(cli, runner, tmp_path, earlier, where, number, passes_left):
    request = [
        "generate",
        write_json(tmp_path / "t.json", LONG),
        *ON_TINY,
        "--out",
        tmp_path / "out/v.mp4",
        "--overwrite",
    ]
    stopped = run_process([sys.executable, "-c", SIGNALLED, *where, int(number), *request])
    if number == signal.SIGKILL:
        assert stopped.code == -number
    else:
        assert stopped.code == 128 + number and "give the same command" in stopped.err
    assert "Traceback" not in stopped.err and visible(tmp_path / "out") == earlier

    resumed = cli(*request)
    assert resumed.code == 0 and resumed.err.count("denoise: done") == passes_left
    assert names_in(tmp_path / "out") == ["v.first-frame.png", "v.mp4", "v.run.json"]
    whole = runner.generate(LONG, tmp_path / "whole.mp4")
    assert latents_hashes(whole) == [
        made.latents_sha256 for made in RunFiles(tmp_path / "out/v.mp4").read_record().result.passes
    ]


@pytest.mark.parametrize("call", [1, 2, 3])
def test_a_stop_between_the_final_renames_leaves_no_video_without_its_record(
    runner, tmp_path, earlier, monkeypatch, call
):
    publish = RunFiles.publish

    def interrupted(self, staged):
        with monkeypatch.context() as renaming:
            fail_on_call(renaming, Path, "replace", call, KeyboardInterrupt())
            publish(self, staged)

    with monkeypatch.context() as stopping, pytest.raises(KeyboardInterrupt):
        stopping.setattr(RunFiles, "publish", interrupted)
        runner.generate(small(seed=1), tmp_path / "out/v.mp4", overwrite=True)
    assert not (tmp_path / "out/v.mp4").exists()
    monkeypatch.setattr(one_pass, "denoise", lambda *_: pytest.fail("the finished pass was lost"))
    assert runner.generate(small(seed=1), tmp_path / "out/v.mp4").read_record().seed == 1


@pytest.mark.parametrize(
    ("owner", "name", "error", "words"),
    [
        (one_pass, "denoise", MemoryError(), "out of RAM"),
        (store, "save", OSError(errno.ENOSPC, "No space left on device"), "the disk is full"),
    ],
)
def test_running_out_of_something(runner, tmp_path, earlier, monkeypatch, owner, name, error, words):
    fail_on_call(monkeypatch, owner, name, 2, error)
    with pytest.raises(h3run.RunError, match=words):
        runner.generate(LONG, tmp_path / "out/v.mp4", overwrite=True)
    after = visible(tmp_path / "out")
    assert words.encode() in after.pop("v.failed.json") and after == earlier
    runner.generate(LONG, tmp_path / "out/v.mp4", overwrite=True)
    assert visible(tmp_path / "out").keys() == earlier.keys()


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_the_muxer_meeting_a_full_disk(runner, tmp_path, earlier):
    (workspace := RunFiles(tmp_path / "out/v.mp4").workspace).mkdir()
    (workspace / "staged.mp4").symlink_to("/dev/full")
    with pytest.raises(h3run.RunError, match="the disk is full"):
        runner.generate(small(seed=1), tmp_path / "out/v.mp4", overwrite=True)
    assert visible(tmp_path / "out").items() >= earlier.items()


def test_too_little_disk_is_found_before_sampling(runner, tmp_path, monkeypatch):
    monkeypatch.setattr(outputs, "free_disk_bytes", lambda _: 1000)
    with pytest.raises(h3run.RunError, match=r"needs up to [\d.]+ MB"):
        runner.generate(LONG, tmp_path)
    assert names_in(tmp_path) == []


@pytest.mark.parametrize("change", [None, "another request", "its last bytes", "its seed"])
def test_a_finished_pass_is_reused_only_if_it_is_whole_and_for_the_same_request(runner, tmp_path, monkeypatch, change):
    fail_on_call(monkeypatch, one_pass, "denoise", 2, KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        runner.generate(LONG, tmp_path / "v.mp4")
    timeline = LONG | {"prompt": "Another."} if change == "another request" else LONG
    [path] = tmp_path.glob(".v.partial/passes/*.safetensors")
    good = path.read_bytes()
    damaged = {"its last bytes": good[:-4] + b"oops", "its seed": good.replace(b'seed\\":0', b'seed\\":1')}
    assert good not in damaged.values()
    path.write_bytes(damaged.get(change, good))

    again, whole = (runner.generate(timeline, tmp_path / name) for name in ("v.mp4", "whole.mp4"))
    assert latents_hashes(again) == latents_hashes(whole)
    passes = again.read_record().result.passes
    assert [made.reused for made in passes] == [change is None, False] and passes[0].seed == 0


def test_cancelling_stops_within_a_step_and_keeps_finished_passes(runner, tmp_path):
    cancel, steps = Event(), []

    def progress(stage, done, total):
        steps.extend([done] if stage == "denoise" else [])
        if len(steps) == 6:
            cancel.set()

    with pytest.raises(h3run.Cancelled):
        runner.generate(LONG, tmp_path / "v.mp4", steps=3, progress=progress, cancel=cancel)
    assert steps == [0, 1, 2, 3, 0, 1] and names_in(tmp_path) == [".v.partial"]
    passes = runner.generate(LONG, tmp_path / "v.mp4", steps=3).read_record().result.passes
    assert [made.reused for made in passes] == [True, False]


def test_a_second_run_on_one_output_is_refused_and_the_first_finishes(runner, tmp_path, monkeypatch):
    second, denoise = [], one_pass.denoise
    request = ["generate", write_json(tmp_path / "t.json", small(seed=9)), *ON_TINY, "--out", tmp_path / "v.mp4"]

    def with_a_rival(*arguments):
        second.append(run_process(command(*request)))
        return denoise(*arguments)

    monkeypatch.setattr(one_pass, "denoise", with_a_rival)
    assert runner.generate(small(), tmp_path / "v.mp4").read_record().seed == 0
    assert second[0].code == 1 and "another run is making" in second[0].err
