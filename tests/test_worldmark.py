"""A benchmark as a batch: WorldMark's folders, shares, dry runs and the log."""

import json
from itertools import product
from pathlib import Path

import pytest
from PIL import Image
from support import CASES, ON_TINY, fail_on_call, segments, small

import h3run
from h3run.media.frames import read_frames
from h3run.runner import chain
from h3run.runner.shares import share_of
from h3run.runner.shot import new_shot
from h3run.runner.timelines import CHECKED_IN_FULL
from h3run.schedule.timeline import Defaults

PROTOCOL = "Made-up protocol\n 1: W   (on)\n 2: RL  (there and back)\n12: WSAD (around)\n\nHeld for 20 s.\n"
CAPTIONS = ['A "red" café, \\ with a\u2028door.', "A bridge."]
GENERATE = ("generate", "m.jsonl", "--out", "set")
QUICKLY = ("--width", 32, "--height", 32, "--steps", 1)


def made_up_split(root, view="third_view", domain="real", rows="1, 12\n2"):
    (folder := root / "arena_inputs" / view / domain).mkdir(parents=True)
    (root / "arena_inputs/action_protocol.txt").write_text(PROTOCOL)
    (folder.parent / f"prompt_{domain}.txt").write_text("\n".join(CAPTIONS) + "\n", encoding="utf-8")
    (folder.parent / f"{domain}_action.txt").write_text(rows)
    Image.new("RGB", (48, 32), "red").save(folder / "000.jpg")
    Image.new("RGB", (32, 32), "blue").save(folder / "001.jpg", "WEBP")
    return folder


def write_manifest(lines):
    Path("m.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


def tree(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize(("view", "domain"), list(product(["first_view", "third_view"], ["real", "style"])))
def test_a_split_becomes_a_manifest(cli, tmp_path, monkeypatch, view, domain):
    monkeypatch.chdir(folder := made_up_split(tmp_path, view, domain))
    cases = [json.loads(line) for line in cli("convert", ".").out.splitlines()]
    wording = {"wording": "first-person"} if view == "first_view" else {}
    scenes = [{"first_frame": str(folder / f"00{n}.jpg"), "prompt": CAPTIONS[n], **wording} for n in (0, 1)]
    assert cases == [
        {"id": "000_001", **scenes[0], **segments((0, 20, "W"))},
        {"id": "000_012", **scenes[0], **segments((0, 20, "W"), (20, 40, "S"), (40, 60, "A"), (60, 80, "D"))},
        {"id": "001_002", **scenes[1], **segments((0, 20, "L"), (20, 40, "J"))},
    ]
    turns = h3run.plan({name: value for name, value in cases[2].items() if name != "id"}).clauses
    assert "right" in turns[0] and "left" in turns[-1] and ("the man" in turns[0]) == (view == "third_view")


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("third_view/prompt_real.txt", "A.\n\nB.", "prompt_real.txt: line 2 is empty"),
        ("third_view/prompt_real.txt", "A.", "has 2 pictures, prompt_real.txt has 1 lines"),
        ("third_view/real_action.txt", "1\n2, 7", "line 2: '7' is not the id of an action"),
        ("third_view/real_action.txt", "1, 01\n2", "line 1: action 01 is given twice"),
        ("third_view/real/002.jpg", "", "has 3 pictures"),
        ("action_protocol.txt", "1: WQ", "action 1 is 'WQ'"),
        ("action_protocol.txt", "1: W\n1: S", "action 1 is given twice"),
    ],
)
def test_a_split_whose_files_disagree_is_refused(cli, tmp_path, name, text, words):
    folder = made_up_split(tmp_path)
    (tmp_path / "arena_inputs" / name).write_text(text)
    refused = cli("convert", folder)
    assert (refused.code, refused.out) == (2, "") and words in refused.err


def test_another_folder_or_a_gap_among_the_pictures_is_refused(cli, tmp_path):
    folder = made_up_split(tmp_path)
    assert "not one of WorldMark's picture folders" in cli("convert", folder.parent).err
    assert "takes no --actions, --unit or --fps" in cli("convert", folder, "--fps", 16).err
    (folder / "001.jpg").rename(folder / "002.jpg")
    assert "has no 001.jpg" in cli("convert", folder).err


@pytest.mark.slow
def test_a_split_gives_only_its_videos_though_a_run_was_killed(cli, forked, tmp_path, caching):
    (tmp_path / "elsewhere").mkdir()
    folder = made_up_split(tmp_path, rows="1\n1, 2").relative_to(tmp_path)
    (tmp_path / "elsewhere/m.jsonl").write_text(cli("convert", folder).out)
    request = ("generate", tmp_path / "elsewhere/m.jsonl", "--out", tmp_path / "set", *QUICKLY, *ON_TINY)
    dying = "import os, h3run.cli, h3run.outputs.workspace as w; w.Workspace.publish = lambda _: os._exit(9)"
    assert forked(f"{dying}; h3run.cli.main()", *request, "--shard", "0/2").code == 9
    assert [path.name for path in (tmp_path / "set").rglob("*.mp4")] == ["video.mp4"]
    assert [cli(*request, "--shard", f"{n}/2").code for n in (1, 0)] == [0, 0]
    frames = {path.name: sum(1 for _ in read_frames(path)) for path in (tmp_path / "set").rglob("*.mp4")}
    assert frames == {"000_001.mp4": 480, "001_001.mp4": 480, "001_002.mp4": 960}


def shares_of(timelines, count, seeds=(None,)):
    runs = list(product((new_shot(timeline, Defaults()) for timeline in timelines), seeds))
    shares = [share_of(runs, share, count) for share in range(count)]
    assert sorted(place for share in shares for place in share) == list(range(len(runs)))
    return shares


def branching(first, second, **fields):
    return small(**segments((0, 6, first), (6, 8, second)), **fields)


def test_runs_that_start_alike_are_in_one_share():
    lines = [branching("W", "S"), small(preset="forward", duration=8), branching("A", "S"), branching("A", "D")]
    assert shares_of(lines, 2) == [[0, 1], [2, 3]]
    assert shares_of(lines[:2], 2, seeds=[0, 1]) == [[0, 2], [1, 3]]


@pytest.mark.parametrize(
    "other",
    [
        {"seed": 1},
        {"wording": "first-person"},
        {"prompt": "A cat."},
        {"first_frame": CASES / "tall.png"},
        segments((0, 5, "W"), (5, 8, "S")),
    ],
)
def test_runs_that_start_differently_take_turns(other):
    lines = [branching("W", "S"), branching("W", "S") | other, branching("A", "S"), branching("D", "S")]
    assert shares_of(lines, 2) == [[0, 2], [1, 3]]


def test_shares_get_about_equal_work():
    assert shares_of([branching("W", "S")] * 7, 3) == [[0, 3, 6], [1, 4], [2, 5]]
    long_and_short = [small(preset="forward", duration=seconds, seed=n) for n, seconds in enumerate([5, 15, 5, 5])]
    assert shares_of(long_and_short, 2) == [[1], [0, 2, 3]]
    assert shares_of([small()], 3) == [[0], [], []]


def test_shares_do_not_depend_on_how_a_folder_is_spelled(monkeypatch):
    monkeypatch.chdir(CASES)
    lines = [branching("W", "S", first_frame="wide.png"), branching("W", "D"), branching("A", "S"), branching("D", "S")]
    assert shares_of(lines, 2) == [[0, 1], [2, 3]]


def short_chain(second, **fields):
    """Two passes of 22 frames. The first is the same in all."""
    return small(cues=[{"at": 0.5, "actions": {"slots": [second] * 7}}], steps=1, **fields)


def test_a_dry_run_counts_the_passes_that_the_run_then_makes(cli, tmp_path, caching, monkeypatch):
    write_manifest([short_chain("S", id="a"), short_chain("A", id="b")])
    dry = (*GENERATE, *ON_TINY, "--dry-run", "--json")
    assert cli(*dry).json == {"runs": 2, "passes": 3} and not (tmp_path / "set").exists()
    assert cli(*dry, "--no-reuse").json["passes"] == 4
    assert cli(*GENERATE, *ON_TINY, "--shard", "0/2").code == 0
    before = tree(tmp_path / "set")
    assert cli(*dry).json == {"runs": 2, "passes": 1} and tree(tmp_path / "set") == before
    assert cli(*GENERATE, *ON_TINY).err.count("with 1 of its passes reused") == 1
    assert "2 runs: 0 passes still to make, and no more disk" in cli(*dry[:-1]).out
    refused = cli(*dry, "--seed", 1)
    assert refused.code == 2 and refused.err.count("was made from another request") == 2


def test_a_dry_run_counts_what_an_interrupted_run_left_and_shares_nothing_without_a_cache(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("H3RUN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("H3RUN_CACHE_GIB", "0")
    write_manifest([short_chain("S", id="a"), short_chain("A", id="b")])
    fail_on_call(monkeypatch, chain, "make_pass", 2, h3run.RunError("interrupted"))
    assert cli(*GENERATE, *ON_TINY, "--shard", "0/2").code == 1
    assert cli(*GENERATE, *ON_TINY, "--dry-run", "--json").json["passes"] == 1 + 2


def test_a_dry_run_answers_without_the_weights(cli, tmp_path):
    write_manifest([short_chain("S"), short_chain("A"), short_chain("S", first_frame=str(CASES / "tall.png"))])
    answer = cli(*GENERATE, "--dry-run", "--json", "--seeds", "0-1", "--attempts", 3)
    assert answer.json == {"runs": 6, "passes": 10} and not (tmp_path / "set").exists()
    assert "cannot be run here" in answer.err and "up to 3 times" in answer.err
    assert cli(*GENERATE, "--dry-run", "--patch", "nonesuch").code == 2
    assert cli(*GENERATE, "--dry-run", *ON_TINY, "--checkpoint", "nonesuch").code == 2


def test_a_dry_run_decodes_every_image(cli, tmp_path):
    (tmp_path / "cut.png").write_bytes((CASES / "tall.png").read_bytes()[:2000])
    lines = [small(seed=seed) for seed in range(CHECKED_IN_FULL)]
    write_manifest([*lines, small(first_frame="cut.png"), small(last_frame="cut.png")])
    refused = cli(*GENERATE, "--dry-run")
    assert refused.code == 2 and all(f"line {CHECKED_IN_FULL + n}: " in refused.err for n in (1, 2))


def test_a_batch_tells_harmless_notes_once_and_lost_input_for_each(cli):
    harmless = [small(**segments((0, 1 + n, "W"), (1 + n, 6 + 5 * n, "S"))) for n in range(3)]
    lossy = [small(slots=["W+S"] * 7, seed=seed) for seed in range(2)]
    replaced = [short_chain("S", seed=seed) for seed in range(2)]
    write_manifest([*harmless, *lossy, *replaced, small(first_frame=str(CASES / "tall.png"))])
    log = cli(*GENERATE, "--dry-run").err
    told = ("passes of 124", "shift:", "not repeated", "conflict:", "actions replace", "the crop removes")
    assert [log.count(words) for words in told] == [1, 1, 1, 2, 2, 2]
    assert "line 4:\nconflict" in log and "line 5:\nconflict" in log


@pytest.mark.parametrize(
    "fields",
    [
        segments((0, 1, "W")),
        {"preset": "forward", "duration": 5.25},
        {"preset": "forward", "num_frames": 141},
        {"preset": "forward", "duration": 2, "pass_frames": 22},
        {"wording": "first-person"},
        {"last_frame": str(CASES / "wide.png")},
    ],
)
def test_each_harmless_note_is_known_as_one(cli, fields):
    write_manifest([small(**fields, seed=seed) for seed in range(2)])
    log = cli(*GENERATE, "--dry-run").err
    assert "not repeated" in log and "line 2" not in log
