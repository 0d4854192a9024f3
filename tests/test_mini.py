"""From timeline to video to verdict, with the built-in model, and from a wheel."""

import getpass
import json
import os
import sys
import zipfile

from support import EXAMPLES, ON_MINI, ROOT, command, run_process

import h3run
from h3run.model import compiling
from h3run.record import provenance
from h3run.resources import cache_folder


def test_the_quick_start_follows_its_timeline_and_says_what_it_is(cli, tmp_path):
    made = cli("generate", EXAMPLES / "quickstart.json", *ON_MINI)
    result = cli("evaluate", "generated.mp4", "--json").json
    assert [stretch["verdict"] for stretch in result["stretches"]] == ["pass"] * 4
    record = json.loads((tmp_path / "generated.run.json").read_text())
    assert "not H3-World" in made.err and "not H3-World" in record["build"]["model_notice"]
    assert record["request"]["timeline"].items() >= {"width": 128, "height": 96, "steps": 6}.items()


def test_generate_needs_nothing_that_windows_lacks(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "resource", None)
    monkeypatch.delattr(os, "getuid")
    monkeypatch.setenv("USER", "someone")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(cache_folder() / "elsewhere"))
    assert cli("generate", EXAMPLES / "preset.json", *ON_MINI, "--num-frames", 22).code == 0
    compiling._keep_graphs_with_the_weights()
    assert (cache_folder() / f"compiled-{getpass.getuser()}").is_dir()


def test_without_its_lora_mini_ignores_the_timeline(tmp_path):
    run = h3run.Runner("mini", "cpu", checkpoint="none").generate(EXAMPLES / "slots.json", tmp_path)
    result = h3run.evaluate(run.video)
    assert (result.verdict, result.blame) == ("fail", "mechanism")


def test_the_wheel_is_whole_away_from_the_checkout(tmp_path):
    assert run_process([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT).code == 0
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
        sizes = {item.filename: item.file_size for item in wheel.infolist()}
    assert {name.split("/")[0] for name in sizes if ".dist-info/" not in name} == {"h3run"}
    assert {
        "h3run/py.typed",
        "h3run/reports/templates/report.html",
        "h3run/configs/experiments/presets.toml",
    } <= set(sizes)
    assert sum(size for name, size in sizes.items() if name.startswith("h3run/mini/")) < 10**7

    installed = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}}
    assert str(tmp_path / "site") in run_process([sys.executable, "-c", "import h3run; print(h3run)"], **installed).out
    installed["env"]["H3RUN_COMMIT"] = "abc123"
    made = run_process(command("generate", EXAMPLES / "preset.json", *ON_MINI), **installed)
    assert made.code == 0, made.err
    build = json.loads((tmp_path / "generated.run.json").read_text())["build"]
    assert (build["source_sha256"], build["commit"]) == (provenance.source_sha256(), "abc123")
