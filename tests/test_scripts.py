"""Training and the benchmarks still run against the package, at the least size. Their timings are not looked at."""

import sys

import pytest
import torch
from support import small

import h3run
from benchmarks import chain, mini, plan
from training import __main__ as training
from training import examples, transformer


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


def test_the_cpu_benchmarks_run(capsys):
    plan.main([1])
    chain.main([1], ["slots"])
    mini.count_reversals("mini", "exact", trials=1)
    mini.measure_held("mini", "W", views=1)
    printed = capsys.readouterr().out
    for words in ("recording, 1 s", "1 passes", "Python, slots.json", "{'pass': 1}", "1 views: 1 pass"):
        assert words in printed
