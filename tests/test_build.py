"""The build in a record, and in every cache key, must name what really made the video."""

import re

import pytest
import torch
from support import TINY, one_pass, small

import h3run
from h3run.loader.weights import Weights
from h3run.record import provenance
from h3run.resources import PACKAGE


@pytest.mark.parametrize("name", ["tokenizer/merges.txt", "processor/preprocessor_config.json", "vae/config.json"])
def test_a_file_that_is_replaced_while_the_weights_are_hashed_is_refused(own_model, monkeypatch, name):
    identify = Weights.identify

    def replacing(*arguments):
        identity = identify(*arguments)
        (own_model / name).write_text((own_model / name).read_text().rstrip())
        return identity

    monkeypatch.setattr(Weights, "identify", replacing)
    with pytest.raises(h3run.RunError, match=f"{name} changed while"):
        h3run.Runner(own_model, "cpu")


def test_a_runner_keeps_the_thread_count_that_its_build_names(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    before, seen = torch.get_num_threads(), set()
    try:
        torch.set_num_threads(1)
        runner = h3run.Runner(TINY, "cpu")
        torch.set_num_threads(2)
        one_pass(runner, small(), progress=lambda *_: seen.add(torch.get_num_threads()))
        assert seen == {1} and "threads: 1" in runner.build.device_name and torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(before)


def test_cache_keys_cover_the_code_of_a_pass_and_no_other(monkeypatch):
    hashes, before = provenance._file_hashes(), (provenance.source_sha256(), provenance.compute_sha256())

    def changes(name):
        monkeypatch.setattr(provenance, "_file_hashes", lambda: hashes | {name: hashes[name][::-1]})
        return provenance.source_sha256() != before[0], provenance.compute_sha256() != before[1]

    assert changes("cli/options.py") == (True, False)
    # What a pass imports either decides its bits, or is listed here as unable to.
    plumbing = {"errors", "files", "progress", "caches", "documents", "resources", "parallel/processes"}
    in_the_request = {"record/record", "runner/shot", "schedule/images", "runner/preview", "runner/stopwatch"}
    for name in [name for name in hashes if name.startswith(("model/", "routing/", "runner/")) and changes(name)[1]]:
        for module in re.findall(r"from h3run\.([\w.]+) import", (PACKAGE / name).read_text()):
            if (path := module.replace(".", "/")) not in plumbing | in_the_request and f"{path}.py" in hashes:
                assert changes(f"{path}.py") == (True, True), f"{name} imports {module}"
