"""Whatever goes wrong: a clear message, no partial file under a final name, and earlier results intact."""

import errno
import signal
import sys
from pathlib import Path
from threading import Event

import pytest
from forks import H3RUN
from support import (
    CASES,
    ON_TINY,
    TINY,
    fail_on_call,
    latents_hashes,
    names_in,
    run_process,
    segments,
    small,
    write_json,
)

import h3run
from h3run.files import whole_file, write_whole
from h3run.media import video
from h3run.model.vaes import Vaes
from h3run.outputs.workspace import Workspace
from h3run.record import provenance
from h3run.record.run_files import RunFiles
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
        (("h3run.runner.joining", "file_sha256", 1), signal.SIGKILL, 0),
    ],
    ids=["killed sampling", "Ctrl-C", "docker stop while decoding", "killed writing"],
)
def test_a_stopped_run_goes_on_from_its_last_finished_pass(
    cli, forked, runner, tmp_path, earlier, where, number, passes_left
):
    request = [
        "generate",
        write_json(tmp_path / "t.json", LONG),
        *ON_TINY,
        "--out",
        tmp_path / "out/v.mp4",
        "--overwrite",
    ]
    stopped = forked(SIGNALLED, *where, int(number), *request)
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


@pytest.mark.parametrize("call", [1, 2, 3, 4])
def test_a_stop_between_the_final_renames_leaves_no_video_without_its_record(
    runner, tmp_path, earlier, monkeypatch, call
):
    publish, another = Workspace.publish, small(seed=1, first_frame=CASES / "tall.png")

    def interrupted(self):
        with monkeypatch.context() as renaming:
            fail_on_call(renaming, Path, "replace", call, KeyboardInterrupt())
            publish(self)

    with monkeypatch.context() as stopping, pytest.raises(KeyboardInterrupt):
        stopping.setattr(Workspace, "publish", interrupted)
        runner.generate(another, tmp_path / "out/v.mp4", overwrite=True, save_latents=True)
    assert not (tmp_path / "out/v.mp4").exists()
    monkeypatch.setattr(one_pass, "denoise", lambda *_: pytest.fail("the finished pass was lost"))
    assert runner.generate(another, tmp_path / "out/v.mp4", save_latents=True).read_record().seed == 1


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
def test_the_muxer_meeting_a_full_disk(runner, tmp_path, earlier, monkeypatch):
    join = video.join
    monkeypatch.setattr(video, "join", lambda _, *rest: join(Path("/dev/full"), *rest))
    with pytest.raises(h3run.RunError, match="the disk is full"):
        runner.generate(small(seed=1), tmp_path / "out/v.mp4", overwrite=True)
    assert visible(tmp_path / "out").items() >= earlier.items()


def test_too_little_disk_is_found_before_sampling(runner, tmp_path, monkeypatch):
    monkeypatch.setattr("h3run.outputs.destination.free_disk_bytes", lambda _: 1000)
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
    damaged = {"its last bytes": good[:-4] + b"oops", "its seed": good.replace(b'seed":0', b'seed":1')}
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


def test_a_second_run_on_one_output_is_refused_and_the_first_finishes(runner, forked, tmp_path, monkeypatch):
    second, denoise = [], one_pass.denoise
    request = ["generate", write_json(tmp_path / "t.json", small(seed=9)), *ON_TINY, "--out", tmp_path / "v.mp4"]

    def with_a_rival(*arguments):
        second.append(forked(H3RUN, *request))
        return denoise(*arguments)

    monkeypatch.setattr(one_pass, "denoise", with_a_rival)
    assert runner.generate(small(), tmp_path / "v.mp4").read_record().seed == 0
    assert second[0].code == 1 and "another run is making" in second[0].err


def test_an_interrupted_overwrite_batch_goes_on_with_the_same_command(cli, tmp_path, monkeypatch):
    request = ["generate", write_json(tmp_path / "t.json", small(steps=1)), *ON_TINY, "--seeds", "0-2", "--json"]
    cli(*request)
    request += ["--overwrite", "--scene-prompt", "A cat."]
    with monkeypatch.context() as stopping:
        fail_on_call(stopping, one_pass, "denoise", 2, SystemExit(130))
        assert cli(*request).code == 130
    assert [run["status"] for run in cli(*request).json] == ["skipped", "ok", "ok"]
    assert [run["status"] for run in cli(*request).json] == ["skipped"] * 3


def test_resuming_on_another_build_says_so_and_keeps_the_passes_meanwhile(runner, tmp_path, monkeypatch, caplog):
    def interrupted(runner, call):
        with monkeypatch.context() as stopping, pytest.raises(KeyboardInterrupt):
            fail_on_call(stopping, one_pass, "denoise", call, KeyboardInterrupt())
            runner.generate(LONG, tmp_path / "v.mp4")

    interrupted(runner, 2)
    with monkeypatch.context() as upgraded:
        upgraded.setattr(provenance, "package_versions", lambda: runner.build.packages | {"numpy": "9.0"})
        interrupted(h3run.Runner(TINY, "cpu"), 1)
    [line] = caplog.messages
    assert "finished passes (1) are from another build (numpy was" in line
    assert runner.generate(LONG, tmp_path / "v.mp4").read_record().result.passes[0].reused
    assert caplog.messages == [line]


@pytest.mark.parametrize("library", ["turns it into another error", "swallows it"])
def test_a_signal_during_loading_stops_the_batch_whatever_a_library_does(cli, tmp_path, monkeypatch, library):
    handlers, load_ends = {}, Vaes.load_ends
    monkeypatch.setattr(signal, "signal", handlers.__setitem__)

    def signalled(self):
        try:
            handlers[signal.SIGTERM](signal.SIGTERM, None)
        except BaseException:
            if library != "swallows it":
                raise ValueError("could not determine the shape of the object") from None
        load_ends(self)

    monkeypatch.setattr(Vaes, "load_ends", signalled)
    result = cli("generate", write_json(tmp_path / "t.json", small()), *ON_TINY, "--seeds", "0-1")
    assert result.code == 143 and "failed" not in result.err and names_in(tmp_path) == ["t.json"]


def test_what_a_kill_leaves_goes_with_the_next_write_but_a_live_writers_scratch_stays(tmp_path):
    killed = "from h3run.files import *\nwith whole_file(Path('a')) as part: part.touch(); os.kill(os.getpid(), 9)"
    assert run_process([sys.executable, "-c", killed], cwd=tmp_path).code == -9 and names_in(tmp_path)
    with whole_file(tmp_path / "b") as part:
        part.touch()
        write_whole(tmp_path / "c", "")
    assert names_in(tmp_path) == ["b", "c"]


def test_a_kill_just_after_the_video_appears_leaves_nothing_for_good(runner, tmp_path, monkeypatch):
    with monkeypatch.context() as killed:
        killed.setattr(Workspace, "_drop_passes", lambda _: None)
        runner.generate(small(), tmp_path / "v.mp4")
    assert ".v.partial" in names_in(tmp_path) and runner.generate(small(), tmp_path / "v.mp4").status == "skipped"
    assert names_in(tmp_path) == ["v.first-frame.png", "v.mp4", "v.run.json"]
