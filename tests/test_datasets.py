"""Manifests, shares and the index."""

import json
import re
import shutil
from contextlib import ExitStack
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import CASES, ON_TINY, ROOT, names_in, segments, small

import h3run
from h3run.outputs.workspace import Workspace
from h3run.record.run_files import RunFiles
from h3run.runner import batch

GENERATE = ("generate", "clips.jsonl", "--out", "clips", *ON_TINY, "--json")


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
    assert short.pop("prompts") == [{"frames": [0, 22], "prompt": "A man."}]
    assert short == {"file_name": "7.mp4", "prompt": "A man.", "seed": 0, "meta": "null", "actions": ["W"] * 22}
    assert json.loads(walk["meta"]) == meta and walk["actions"] == ["W"] * 120 + ["W+J"] * 12 + [""] * 12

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


def statuses(outcome):
    return [run["status"] for run in json.loads(outcome.out)]


@pytest.mark.parametrize("ids", [["held", "free"], ["held"]])
@pytest.mark.parametrize(("holder", "status"), [("finishes", "skipped"), ("gives up", "ok")])
def test_a_batch_waits_for_a_video_that_another_run_holds(cli, runner, tmp_path, monkeypatch, ids, holder, status):
    write_manifest(tmp_path / "clips.jsonl", [small(id=name, steps=1) for name in ids])
    seen = []

    def sleep(_):
        seen.append(videos_in(tmp_path / "clips"))
        if len(seen) == 3:
            holding.close()
            if holder == "finishes":
                runner.generate(small(steps=1), tmp_path / "clips/held.mp4")

    monkeypatch.setattr(batch, "time", SimpleNamespace(sleep=sleep))
    with ExitStack() as holding:
        holding.enter_context(Workspace(RunFiles(tmp_path / "clips/held.mp4")).claimed())
        result = cli(*GENERATE)
    assert result.code == 0 and statuses(result) == [status, "ok"][: len(ids)]
    assert seen == [ids[1:]] * 3 and result.err.count("waiting for") == 1


@pytest.mark.parametrize("shard", ["0/1", "0/2", "0/3"])
def test_overwrite_replaces_only_what_differs(cli, tmp_path, shard):
    lines = [small(id=name, prompt=name, steps=1) for name in "abc"]
    write_manifest(tmp_path / "clips.jsonl", lines)
    request = (*GENERATE, "--shard", shard, "--overwrite")
    made = len(cli(*request).json)
    assert statuses(cli(*request)) == ["skipped"] * made
    write_manifest(tmp_path / "clips.jsonl", [lines[0] | {"seed": 1}, *lines[1:]])
    assert cli(*request[:-1]).code == 2
    assert statuses(cli(*request)) == ["ok"] + ["skipped"] * (made - 1)


@pytest.mark.parametrize(("name", "length"), [("a.run.json", 0), ("a.run.json", 900), ("a.mp4", 900)])
def test_a_truncated_file_fails_only_its_own_video_and_overwrite_mends_it(cli, tmp_path, name, length):
    write_manifest(tmp_path / "clips.jsonl", [small(id=name, steps=1) for name in "ab"])
    cli(*GENERATE, "--shard", "0/2", "--overlay")
    damaged = tmp_path / "clips" / name
    damaged.write_bytes(damaged.read_bytes()[:length])
    result = cli(*GENERATE)
    assert result.code == 1 and statuses(result) == ["failed", "ok"] and "--overwrite" in result.err
    assert damaged.stat().st_size == length
    assert statuses(cli(*GENERATE, "--overwrite", "--overlay")) == ["ok", "skipped"]
    assert cli("verify", "clips/a.mp4").code == 0


@pytest.mark.parametrize("text", ["my notes", '{"format": "mine"', '{\n "format": 2,\n "seed": 1}'])
def test_a_users_file_under_a_records_name_fails_only_that_video_and_stays(cli, tmp_path, text):
    write_manifest(tmp_path / "clips.jsonl", [small(id=name, steps=1) for name in "ab"])
    write_manifest(theirs := tmp_path / "clips/a.run.json", [text])
    result = cli(*GENERATE, "--overwrite")
    assert result.code == 1 and statuses(result) == ["failed", "ok"] and theirs.read_text() == text + "\n"


@pytest.fixture
def opened(tmp_path, monkeypatch):
    """The rows that the manual's own line gives, by their videos' names."""
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "loaded")
    [line] = re.findall(r"datasets\.load_dataset\(.*\)", (ROOT / "docs/takes.md").read_text(encoding="utf-8"))

    def rows():
        dataset = eval(line, {"datasets": datasets}).cast_column("video", datasets.Video(decode=False))
        assert all(Path(row["video"]["path"]).is_file() for row in dataset)
        return {Path(row["video"]["path"]).stem: row for row in dataset}

    return rows


def test_the_index_opens_whole_whatever_the_ids_seeds_and_meta(cli, tmp_path, opened):
    ids = ["street", "train-station", "test", "val_1", "a.eval", "[x] #1 100%.zip", "metadata", "__雨"]
    seeds = [0, 2**63, 2**64 - 1, -(2**63), 2**53 + 1, 1, 2, 3]
    metas = [None, {"a": 1}, {"a": "1", "file_name": "x"}, [1, "b", None], "2024-01-01", 2**70, 0.1 + 0.2, {}]
    lines = [small(id=name, seed=seed, meta=meta, steps=1) for name, seed, meta in zip(ids, seeds, metas, strict=True)]
    write_manifest(tmp_path / "clips.jsonl", lines[:1])
    assert cli(*GENERATE).code == cli("index", "clips").code == 0
    assert [row["seed"] for row in opened().values()] == [0]

    write_manifest(tmp_path / "clips.jsonl", lines)
    assert cli(*GENERATE, "--overlay").code == cli("index", "clips").code == 0
    rows = opened()
    assert rows.keys() == set(ids)
    assert [int(rows[name]["seed"]) for name in ids] == seeds
    assert [json.loads(rows[name]["meta"]) for name in ids] == metas
    assert all((row["prompt"], row["actions"]) == ("A man.", ["W"] * 22) for row in rows.values())


def test_the_index_opens_with_a_line_that_is_too_long_and_no_keys_in_its_first_megabytes(cli, tmp_path, opened):
    free = small(id="a", clauses=["the man jumps over a very high fence"] * 7, meta="x" * 998_000, steps=1)
    write_manifest(tmp_path / "clips.jsonl", [free, small(id="b", steps=1), small(id="c", steps=1, meta="x" * 10**6)])
    assert cli(*GENERATE).code == 0
    for copy, suffix in product(range(11), ("mp4", "run.json")):
        shutil.copy(tmp_path / f"clips/a.{suffix}", tmp_path / f"clips/a{copy}.{suffix}")
    [reason] = cli("index", "clips", "--json").json["left_out"]
    rows = opened()
    assert "c.mp4" in reason and len(rows) == 13
    assert (rows["a"]["actions"], rows["b"]["actions"]) == ([None] * 22, ["W"] * 22)


def test_an_earlier_releases_dataset_needs_only_a_new_index(cli, tmp_path, opened):
    shutil.copytree(ROOT / "tests/fixtures/format-2", tmp_path / "clips/train")
    old = {"file_name": "train/embedded.mp4", "prompt": "A man.", "seed": 0, "meta": {"a": 1}, "actions": []}
    write_manifest(tmp_path / "clips/metadata.jsonl", [old])
    shutil.copy(tmp_path / "clips/train/embedded.mp4", tmp_path / "clips/a::b.mp4")
    assert "Rename it" in cli("index", "clips").err
    assert list(opened()) == ["embedded", "speech", "take"]


@pytest.mark.parametrize("flags", [[], ["--seeds", "3", "--out", "clips/v.mp4"]])
def test_the_old_video_of_an_edited_line_is_announced_and_can_be_left_out(cli, tmp_path, flags):
    lines = [small(steps=1), small(steps=1, id="take-0123456789abcdef")]
    write_manifest(tmp_path / "clips.jsonl", lines)
    first = cli(*GENERATE, *flags)
    old = Path(first.json[0]["video"]).name
    write_manifest(tmp_path / "clips.jsonl", [small(steps=1, prompt="A cat."), lines[1]])
    assert "not in this batch" not in first.err
    assert f"not in this batch (1), such as {old}" in cli(*GENERATE, *flags).err
    unchecked = cli("index", "clips", "--json")
    assert unchecked.json["videos"] == 3 and "--manifest" in unchecked.err

    checked = cli("index", "clips", "--manifest", "clips.jsonl", "--json")
    assert checked.json["videos"] == 2 and old in checked.json["left_out"][0] and "--manifest" not in checked.err
    assert old not in (tmp_path / "clips/metadata.jsonl").read_text() and old in names_in(tmp_path / "clips")
    with pytest.raises(h3run.InputError, match=r"gone\.jsonl"):
        h3run.index("clips", manifests=["gone.jsonl"])
