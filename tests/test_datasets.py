"""Manifests, shares and the index."""

import json
import shutil

import pytest
from support import CASES, ON_TINY, segments, small

from h3run.record.outputs import RunFiles
from h3run.record.workspace import Workspace


def write_manifest(path, lines):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join((line if isinstance(line, str) else json.dumps(line)) + "\n" for line in lines))


def videos_in(folder):
    return sorted(path.stem for path in folder.glob("*.mp4"))


def test_a_manifest_becomes_an_indexed_dataset(cli, tmp_path):
    chained = small(**segments((0, 5, "W"), (5, 5.5, "W+J"), (5.5, 6, "")), steps=1)
    meta = {"Split": "train", "ids": [1, None]}
    write_manifest(
        tmp_path / "in/clips.jsonl", [{**chained, "id": "walk", "meta": meta}, "", small(first_frame="a.png", id=7)]
    )
    shutil.copy(CASES / "wide.png", tmp_path / "in/a.png")
    assert cli("generate", "in/clips.jsonl", "--out", "set", *ON_TINY).code == 0
    (tmp_path / "set/stray.mp4").write_text("not a video")
    indexed = cli("index", "set")
    assert indexed.code == 0 and "left out" in indexed.err and "stray.mp4" in indexed.err
    short, walk = map(json.loads, (tmp_path / "set/metadata.jsonl").read_text().splitlines())
    assert short == {"file_name": "7.mp4", "prompt": "A man.", "seed": 0, "meta": None, "actions": ["W"] * 22}
    assert walk["meta"] == meta and walk["actions"] == ["W"] * 120 + ["W+J"] * 12 + [""] * 12

    (tmp_path / "set/metadata.jsonl").write_text('{"file_name": "7.mp4", "label": "mine"}')
    assert "h3run did not write" in cli("index", "set").err


def test_every_bad_line_is_reported_with_its_number(cli, tmp_path):
    lines = [
        small(id="a"),
        "{",
        small(id="A"),
        small(id="../b"),
        small(preset="fly"),
        small(first_frame="no.png"),
        "[]",
    ]
    write_manifest(tmp_path / "clips.jsonl", lines)
    refused = cli("generate", "clips.jsonl", "--out", "set", *ON_TINY)
    assert refused.code == 2 and not (tmp_path / "set").exists()
    assert [line.split(":")[0] for line in refused.err.splitlines()[1:]] == [
        f"clips.jsonl, line {n}" for n in range(2, 8)
    ]


def test_shares_are_disjoint_and_names_do_not_depend_on_the_batch(cli, tmp_path):
    lines = [small(seed=seed, steps=1) for seed in range(3)]
    write_manifest(tmp_path / "clips.jsonl", lines)
    shares = [
        cli("generate", "clips.jsonl", "--out", "set", "--shard", f"{n}/2", *ON_TINY, "--json").json for n in (0, 1)
    ]
    assert [[run["status"] for run in share] for share in shares] == [["ok", "ok"], ["ok"]]
    write_manifest(tmp_path / "clips.jsonl", lines[:0:-1])
    assert {run["status"] for run in cli("generate", "clips.jsonl", "--out", "set", *ON_TINY, "--json").json} == {
        "skipped"
    }
    assert cli("generate", "clips.jsonl", "--out", "set", "--shard", "2/3", *ON_TINY, "--json").json == []
    assert "count from 0/8" in cli("generate", "clips.jsonl", "--shard", "8/8").err


def test_one_more_seed_makes_only_that_one(cli, tmp_path):
    (tmp_path / "t.json").write_text(json.dumps(small(steps=1)))
    assert cli("generate", "t.json", "--seeds", "0", *ON_TINY).code == 0
    assert [run["status"] for run in cli("generate", "t.json", "--seeds", "0-1", *ON_TINY, "--json").json] == [
        "skipped",
        "ok",
    ]
    assert videos_in(tmp_path) == ["t-seed0", "t-seed1"]


@pytest.mark.parametrize("ids", [["held", "free"], ["held"]])
def test_a_run_that_another_process_holds_is_busy(cli, tmp_path, ids):
    write_manifest(tmp_path / "clips.jsonl", [small(id=name, steps=1) for name in ids])
    with Workspace(RunFiles(tmp_path / "held.mp4")).claimed():
        runs = cli("generate", "clips.jsonl", *ON_TINY, "--json").json
    assert [run["status"] for run in runs] == ["busy", "ok"][: len(ids)] and not (tmp_path / "held.run.json").exists()
