"""`index --judge`, and the manual's DataLoader."""

import json
import os
import re
import shutil
import signal
import sys
from contextlib import contextmanager
from pathlib import Path
from threading import Barrier

import numpy as np
import psutil
import pytest
from support import EXAMPLES, ON_MINI, ROOT, names_in, run_process, segments, small

import h3run
from h3run.caches import VERDICTS
from h3run.media.frames import read_frames
from h3run.outputs import judging
from h3run.verdicts.criteria import Criteria

ANSWERS = {"a": ("pass", 1.0), "b": ("fail", 0.75), "c": ("undecidable", 0.0)}


@pytest.fixture(scope="module")
def made(runner, tmp_path_factory):
    folder = tmp_path_factory.mktemp("made")
    for seed, name in enumerate(ANSWERS):
        runner.generate(small(seed=seed, steps=1), folder / f"{name}.mp4")
    return folder


@pytest.fixture
def clips(made, tmp_path, caching):
    return shutil.copytree(made, tmp_path / "clips")


@pytest.fixture
def asked(monkeypatch):
    """The names of the videos that are judged, by a stand-in for the worker that answers from `ANSWERS`."""
    names = []

    def ask(video, criteria):
        names.append(video.stem)
        verdict, judged = ANSWERS[video.stem]
        return json.dumps({"verdict": verdict, "judged": judged})

    answer_with(monkeypatch, ask)
    return names


def answer_with(monkeypatch, ask):
    monkeypatch.setattr(judging, "_started_worker", contextmanager(lambda: (yield judging._Worker(ask, lambda: None))))


def indexed(folder):
    rows = map(json.loads, (folder / "metadata.jsonl").read_text().splitlines())
    return {Path(row["file_name"]).stem: (row.get("verdict"), row.get("judged")) for row in rows}


def evaluated(folder, criteria=None):
    results = {video.stem: h3run.evaluate(video, criteria=criteria) for video in folder.glob("*.mp4")}
    return {name: (it.verdict, it.judged) for name, it in results.items()}


def test_only_filters_the_index_and_moves_no_file(cli, clips, asked):
    before = names_in(clips)
    judged = cli("index", "clips", "--judge")
    assert "1 pass, 1 fail, 1 undecidable (3 newly judged)" in judged.err and indexed(clips) == ANSWERS
    kept = cli("index", "clips", "--only", "pass", "--json").json
    assert (kept["videos"], kept["newly_judged"], indexed(clips)) == (1, 0, {"a": ANSWERS["a"]})
    assert names_in(clips) == sorted([*before, "metadata.jsonl"])
    assert cli("index", "clips").code == 0 and indexed(clips) == dict.fromkeys(ANSWERS, (None, None))

    (clips / "a.mp4").unlink()
    for verdict, message in (("pass", "no video has the verdict pass (0 pass, 1 fail"), ("good", "--only takes one")):
        refused = cli("index", "clips", "--only", verdict)
        assert refused.code == 2 and message in refused.err and len(indexed(clips)) == 3


def test_a_video_is_judged_once_wherever_it_lies_and_again_when_anything_changes(clips, asked, monkeypatch):
    def judged_now(**options):
        asked.clear()
        assert h3run.index(clips, judge=True, **options).newly_judged == len(asked)
        return "".join(sorted(asked))

    shutil.copytree(clips, clips.parent / "copies").rename(clips / "copies")
    assert judged_now() == "abc"
    shutil.rmtree(clips / "copies")
    clips = clips.rename(clips.with_name("moved"))
    assert judged_now() == judged_now(criteria=Criteria()) == "" and indexed(clips) == ANSWERS

    with (clips / "a.mp4").open("ab") as video:
        video.write(b"\0\0\0\x08free")
    record = json.loads((clips / "b.run.json").read_text())
    record["request"]["meta"] = "edited"
    (clips / "b.run.json").write_text(json.dumps(record))
    assert judged_now() == "ab"
    assert judged_now(criteria=Criteria(least_turn=1)) == "abc"
    for entry in VERDICTS.folder.glob("*/*"):
        entry.write_bytes(entry.read_bytes()[:20])
    assert judged_now() == "abc"
    monkeypatch.setattr(judging, "_judge_sha256", lambda: "another")
    assert judged_now() == "abc"


@pytest.mark.parametrize("changed", ["verdicts/criteria.py", "media/frames.py", "schedule/keys.py", "cli/index.py"])
def test_the_judges_hash_covers_its_code_and_no_help(monkeypatch, changed):
    before, file_sha256 = judging._judge_sha256(), judging.file_sha256
    monkeypatch.setattr(judging, "file_sha256", lambda path: "other" if path.match(changed) else file_sha256(path))
    assert (judging._judge_sha256() == before) == changed.startswith("cli")


def test_every_core_judges_at_once(clips, monkeypatch):
    all_three = Barrier(3, timeout=30)
    answer_with(monkeypatch, lambda *_: json.dumps({"verdict": "pass", "judged": all_three.wait() / 2}))
    monkeypatch.setattr(judging, "_cores", lambda: 3)
    assert h3run.index(clips, only="pass").videos == 3


def test_a_video_that_changes_or_cannot_be_judged_is_left_out_and_gets_no_stored_verdict(clips, monkeypatch):
    def ask(video, criteria):
        if video.stem == "a":
            shutil.copy(clips / "c.mp4", video)
        return json.dumps({"error": "it is damaged"} if video.stem == "b" else {"verdict": "pass", "judged": 1})

    answer_with(monkeypatch, ask)
    changed, damaged = h3run.index(clips, judge=True).left_out
    assert "a.mp4 changed while" in changed and "b.mp4 cannot be judged: it is damaged" in damaged
    assert list(indexed(clips)) == ["c"] and len(VERDICTS.sizes()) == 1


def test_a_cache_that_cannot_be_written_to_changes_no_result(clips, asked, caching):
    shutil.rmtree(caching, ignore_errors=True)
    caching.touch()
    assert h3run.index(clips, judge=True).videos == 3 and indexed(clips) == ANSWERS


def test_only_the_indexs_own_folder_must_be_writable(clips, asked):
    clips.chmod(0o555)
    try:
        if os.access(clips, os.W_OK):
            pytest.skip("root can write to any folder")
        with pytest.raises(PermissionError):
            h3run.index(clips, judge=True)
        assert not asked and h3run.index(clips.parent, judge=True).videos == 3
    finally:
        clips.chmod(0o755)


def test_a_killed_worker_is_reported_and_the_next_run_gives_evaluates_verdicts(clips, monkeypatch):
    others = set(psutil.Process().children())
    for name in "bc":
        (clips / f"{name}.mp4").unlink()

    def kill_the_workers(stage, done, total):
        if (stage, done) == ("judge", 0):
            for worker in set(psutil.Process().children()) - others:
                worker.kill()

    monkeypatch.setattr(judging, "_cores", lambda: 1)
    with pytest.raises(h3run.RunError, match=r"judging .*\.mp4 ended \(signal 9\)"):
        h3run.index(clips, judge=True, progress=kill_the_workers)
    assert h3run.index(clips, judge=True).newly_judged == 1 and indexed(clips) == evaluated(clips)
    assert set(psutil.Process().children()) == others


@pytest.mark.slow
def test_a_script_with_torch_and_no_main_guard_goes_on_after_a_kill(cli, tmp_path, caching):
    assert cli("generate", EXAMPLES / "clips.jsonl", "--out", "clips", *ON_MINI).code == 0
    (tmp_path / "script.py").write_text(
        "import os, sys, torch, h3run\n"
        "torch.ones(500, 500) @ torch.ones(500, 500)\n"
        "print('started', flush=True)\n"
        "def progress(stage, done, total):\n"
        "    if sys.argv[1:] and (stage, done) == ('judge', 1):\n"
        "        os.kill(os.getpid(), 9)\n"
        "print(h3run.index('clips', judge=True, progress=progress).newly_judged)\n"
    )
    assert run_process([sys.executable, "script.py", "kill"]).code == -signal.SIGKILL
    kept = len(VERDICTS.sizes())
    assert kept and run_process([sys.executable, "script.py"]) == (0, f"started\n{3 - kept}\n", "")
    usual = evaluated(clips := tmp_path / "clips")
    assert indexed(clips) == usual
    h3run.index(clips, criteria=(strict := Criteria(least_stretch_frames=1000)))
    assert indexed(clips) == evaluated(clips, strict) != usual


def test_the_manuals_dataloader_gives_each_frame_with_its_keys(runner, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    timeline = small(**segments((0, 5, "W"), (5, 5.5, "A+J+F"), (5.5, 6, "")), steps=1)
    run = runner.generate(timeline, "clips/two passes.mp4")
    h3run.index("clips")
    manual = (ROOT / "docs/takes.md").read_text(encoding="utf-8")
    [code] = [block for block in re.findall(r"```python\n(.*?)```", manual, re.DOTALL) if "DataLoader" in block]
    exec(code.replace("num_workers=2", "num_workers=0"), names := {"__name__": "__main__"})
    assert capsys.readouterr().out.count("torch.Size([4, 16, 32, 64, 3]) torch.Size([4, 16, 9])") == 2
    frames, actions = map(np.concatenate, zip(*names["Windows"]("clips"), strict=True))
    assert np.array_equal(frames, list(read_frames(run.video))[:144])
    single = names["Windows"]("clips", length=1)  # FFmpeg drops some frames that are sought directly
    assert np.array_equal([single[start][0][0] for start in range(48)], frames[:48])
    keys = ["".join(np.array(list("WASDIJKLF"))[down]) for down in actions]
    assert keys == ["W"] * 120 + ["AJF"] * 12 + [""] * 12
