"""Training and the benchmarks still run against the package, at the least size. Their timings are not looked at."""

import re
import sys

import pytest
import torch
from support import ROOT, TINY, small

import h3run
from benchmarks import attempts, chain, episode, evaluate, full_size, gpu, loading, manifest, mini, plan
from training import __main__ as training
from training import examples, transformer

pytestmark = pytest.mark.slow  # each trains a model, or starts h3run afresh


@pytest.mark.filterwarnings("ignore:.*weight_norm", "ignore:Mismatch dtype")
def test_training_makes_a_model_that_runs(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["training", str(tmp_path / "model"), "--steps", "1"])
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    monkeypatch.setattr(examples, "_HEADS", 2)
    monkeypatch.setattr(transformer, "_frames", lambda *_: 5)
    monkeypatch.setattr(transformer, "CONFIG", transformer.CONFIG | {"hidden_size": 16, "num_attention_heads": 1})
    training.main()
    record = h3run.Runner(tmp_path / "model", "cpu").generate(small(), tmp_path).read_record()
    assert record.build.lora_sha256 and "not H3-World" in record.build.model_notice


def test_the_cpu_benchmarks_run(capsys, tmp_path):
    loading.main(str(tmp_path), "2", full_size=False)
    plan.main([1])
    chain.main([1], ["slots"])
    mini.count_reversals("mini", "exact", trials=1)
    mini.measure_held("mini", "W", views=1)
    manifest.main([3])
    episode.main("2")
    (play := tmp_path / "play.jsonl").write_text('{"segments": [{"start": 0, "end": 0.5, "keys": "J"}]}')
    attempts.main(str(play), "1")
    evaluate.main(str(ROOT / "tests/fixtures/format-1/chained.mp4"), "1")
    printed = capsys.readouterr().out
    for words in (
        "INT8, 0.0 GB from the disk",
        "recording, 1 s",
        "1 passes",
        "Python, slots.json",
        "{'pass': 1}",
        "1 views: 1 pass",
        "3 lines: the first run starts",
        "1 s of video:",
        "after 2 steps",
        "4 attempts, 1 shots",
    ):
        assert words in printed


@pytest.mark.parametrize("layout", ["diffusers", "compact"])
def test_the_full_size_benchmark_runs_on_the_tiny_models_configs(capsys, layout):
    full_size.main(str(TINY), layout)
    assert "3 blocks probed" in (printed := capsys.readouterr().out) and "video holds" in printed


def test_the_gpus_table_goes_on_past_a_failure_and_a_hang(tmp_path, monkeypatch, capsys):
    small_bench = [*gpu.JOBS["headline"].arguments, "--device", "cpu", "--num-frames", "22"]
    jobs = {
        "tests": gpu.Job(["-c", "print('1 failed, 2 passed'); exit(1)"], 60),
        "fast": gpu.Job(["-c", "import time; time.sleep(600)"], 0.5),
        "headline": gpu.Job(small_bench, 300),
        "22-gib": gpu.Job(["-c", "exit(1)"]),
    }
    monkeypatch.setattr(gpu, "JOBS", jobs)
    gpu.main(str(tmp_path))
    printed = capsys.readouterr().out
    rows = {line.split("≤")[0].strip(): line for line in printed.splitlines()}
    assert rows["velocity off upstream's"].endswith("met") and "out of time" in rows["fp8 step"]
    assert rows["slower in 22 GiB"].endswith("not run") and rows["GPU memory needed"].endswith("not measured")
    assert re.search(r"GPU tests +pass +missed", printed) and "SMALL" in printed
