"""The cache of passes saves work, and never changes a result."""

import errno
import os
import shutil
from pathlib import Path

import pytest
from support import CASES, ON_TINY, TINY, names_in, segments, small, write_json

import h3run
from h3run.caches import CACHES, COMPILED, DIGESTS, PASSES, TENSORS, VERDICTS, Cache
from h3run.loader import digests
from h3run.record.run_files import RunFiles

pytestmark = pytest.mark.usefixtures("caching")


def reused(run):
    return [made.reused for made in run.read_record().result.passes]


def test_an_edit_costs_only_the_passes_from_there_on_and_gives_the_same_bits(runner, tmp_path):
    runner.generate(small(**segments((0, 7, "W")), steps=1), tmp_path / "first.mp4")
    edited = small(**segments((0, 6, "W"), (6, 8, "J")), steps=1)
    again = runner.generate(edited, tmp_path / "again.mp4")
    fresh = runner.generate(edited, tmp_path / "fresh.mp4", reuse=False)
    assert (reused(again), reused(fresh), again.reused_passes) == ([True, False], [False, False], 1)
    assert again.video.read_bytes() == fresh.video.read_bytes()


def test_a_video_whose_passes_are_all_there_loads_no_model(runner, tmp_path):
    runner.generate(small(), tmp_path / "a.mp4")
    other = h3run.Runner(TINY, "cpu")
    run = other.generate(small(), tmp_path / "b.mp4")
    assert reused(run) == [True] and other.model.placement is None
    assert all(check.status != "fails" for check in h3run.verify(run.video))


def test_every_input_misses(runner, tmp_path):
    changes = [{}, {"prompt": "A cat."}, {"steps": 1}, {"cfg_scale": 2}, {"seed": 1}, {"slots": ["S"] * 7}]
    image = next(path for path in sorted(CASES.glob("*.png")) if path.name != "wide.png")
    for index, change in enumerate([*changes, {"first_frame": image}]):
        assert reused(runner.generate(small(**change), tmp_path / f"{index}.mp4")) == [False], change
    for index, options in enumerate([{"video_shift": 5}, {"loras": [(next(TINY.glob("*.safetensors")), 0.5)]}]):
        assert reused(h3run.Runner(TINY, "cpu", **options).generate(small(), tmp_path / f"o{index}.mp4")) == [False]


def test_replay_neither_reads_nor_writes_it(cli, tmp_path):
    write_json(tmp_path / "t.json", small())
    assert cli("generate", "t.json", *ON_TINY).code == 0
    assert cli("replay", "generated.mp4").code == 0
    assert RunFiles(tmp_path / "generated-replay.mp4").read_record().result.passes[0].reused is False
    assert len(PASSES.sizes()) == 1


def test_a_damaged_entry_is_made_again(runner, tmp_path):
    first = runner.generate(small(), tmp_path / "first.mp4")
    [entry] = PASSES.folder.glob("*.safetensors")
    whole = entry.read_bytes()
    for index, damaged in enumerate([b"", whole[:-9], whole[:-900] + bytes([whole[-900] ^ 1]) + whole[-899:]]):
        entry.write_bytes(damaged)
        run = runner.generate(small(), tmp_path / f"{index}.mp4")
        assert reused(run) == [False] and run.video.read_bytes() == first.video.read_bytes()
    assert reused(runner.generate(small(), tmp_path / "mended.mp4")) == [True]


def test_a_full_cache_disk_fails_no_run(runner, tmp_path, monkeypatch, caching):
    write_bytes = Path.write_bytes

    def filling(path, content):
        if path.is_relative_to(caching):
            write_bytes(path, content[:100])
            raise OSError(errno.ENOSPC, "No space left on device")
        return write_bytes(path, content)

    monkeypatch.setattr(Path, "write_bytes", filling)
    assert runner.generate(small(), tmp_path).status == "ok"
    assert list(PASSES.folder.iterdir()) == []


def test_the_least_recently_used_go_first(monkeypatch):
    monkeypatch.setenv("H3RUN_CACHE_GIB", str(3500 / 2**30))
    cache = Cache("some", "some things", 1, ".+")
    for second, name in enumerate("abc"):
        cache.add(name, 1000, lambda path: path.write_bytes(bytes(1000)))
        os.utime(cache.folder / name, (second, second))
    cache.used("a")
    cache.add("d", 1000, lambda path: path.write_bytes(bytes(1000)))
    cache.add("too large", 4000, lambda path: path.write_bytes(bytes(4000)))
    assert sorted(path.name for path in cache.folder.iterdir()) == ["a", "c", "d"]


def test_it_is_private_and_the_command_shows_and_clears_it(cli, runner, tmp_path):
    PASSES.folder.mkdir(0o755, parents=True)
    runner.generate(small(), tmp_path)
    assert PASSES.folder.stat().st_mode & 0o777 == 0o700
    shown = cli("cache", "--json").json
    assert shown["limit_bytes"] == 20 * 2**30 and shown["caches"][0]["files"] == 1
    assert "finished passes" in cli("cache", "--clear").out and PASSES.sizes() == []


def test_a_run_outlives_the_clearing_of_the_cache(runner, tmp_path):
    timeline = small(**segments((0, 7, "W")), steps=1)
    first = runner.generate(timeline, tmp_path / "first.mp4")

    def clear(stage, done, total):
        if (stage, done) == ("passes", 2):
            shutil.rmtree(PASSES.folder)

    again = runner.generate(timeline, tmp_path / "again.mp4", progress=clear)
    assert reused(again) == [True, True] and again.video.read_bytes() == first.video.read_bytes()


def test_a_limit_that_is_no_number_is_refused(cli, monkeypatch):
    monkeypatch.setenv("H3RUN_CACHE_GIB", "lots")
    refused = cli("cache")
    assert refused.code == 2 and "H3RUN_CACHE_GIB must be a number" in refused.err


@pytest.mark.parametrize("how", ["cleared", "over the limit"])
def test_only_what_h3run_stored_is_ever_removed(cli, tmp_path, monkeypatch, caching, how):
    monkeypatch.setattr(digests, "_SETTLED_NS", 0)
    theirs = [cache.folder / name for cache in CACHES for name in ("notes.txt", ".hidden", "mine/model.safetensors")]
    theirs += [PASSES.folder / f"{'a' * 32}.safetensors", TENSORS.folder / f"clause/{'a' * 64}.safetensors"]
    theirs += [DIGESTS.folder / ("a" * 64)]
    compiled = [COMPILED.folder / name for name in (f"ab/c{'ab2' * 17}.py", f"triton/{'AB27' * 13}/kernel.cubin")]
    for path in theirs + compiled:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("b" * 64)
        os.utime(path, (0, 0))
    assert cli("generate", write_json(tmp_path / "t.json", small()), *ON_TINY).code == 0
    VERDICTS.add(f"aa/{'a' * 64}", 6, lambda path: path.write_bytes(VERDICTS.mark))
    assert all(cache["files"] for cache in cli("cache", "--json").json["caches"])

    if how == "cleared":
        assert cli("cache", "--clear").code == 0
    else:
        monkeypatch.setenv("H3RUN_CACHE_GIB", "0")
        for cache in CACHES:
            cache.trim()
    assert {path for path in caching.rglob("*") if path.is_file()} == set(theirs)
    assert not any(cache["files"] for cache in cli("cache", "--json").json["caches"])


@pytest.mark.parametrize("written", ["~/kept", "$HOME/kept"])
def test_a_home_folder_that_no_shell_expanded_is_the_home_folder(cli, tmp_path, monkeypatch, written):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("H3RUN_CACHE", written)
    assert PASSES.opened().parent == tmp_path / "home/kept" and names_in(tmp_path) == ["home"]
    monkeypatch.setenv("H3RUN_CACHE", "~no-such-user/kept")
    refused = cli("cache")
    assert refused.code == 2 and "unknown home folder" in refused.err
