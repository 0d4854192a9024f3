"""Patches whose reaches are windows of slots."""

import hashlib
import json
from itertools import product

import numpy as np
import pytest
import torch
from support import ON_TINY, TINY, latents_hashes, one_pass, relative_error, small, write_json

import h3run
from h3run.experiment.definition import load_definition
from h3run.model import kernels
from h3run.routing.attention import TUNED_TABLE, Routes
from h3run.routing.kernels import MASKED
from h3run.routing.layout import Layout
from h3run.routing.patch import Patch, load_patch

KINDS = ("static", "clause", "video")
SINGLE_EGRESS = {"static.clause": '"none"', "clause.clause": '"own"', "clause.video": '"own"', "video.clause": '"own"'}
LAYOUT = Layout(5, (1, 4), (3, 1, 4, 2, 5, 2, 3), slots=7, rows_high=1, rows_wide=2, audio_steps=3)
# Each reach as it is written, and whether a reader in slot k may read slot j.
MEANINGS = {
    '"all"': lambda k, j: True,
    '"none"': lambda k, j: False,
    '"own"': lambda k, j: j == k,
    "{ from = -1, to = 1 }": lambda k, j: abs(j - k) <= 1,
    "{ to = 0 }": lambda k, j: j <= k,
    "{ to = -1 }": lambda k, j: j < k,
    "{ from = 2 }": lambda k, j: j > k + 1,
    "{ from = -2, to = -2 }": lambda k, j: j == k - 2,
}
NEIGHBOURS = {"video.clause": "{ from = -1, to = 1 }"}
CAUSAL = {"static.video": '"none"', "video.video": "{ to = 0 }", "video.clause": "{ to = 0 }"}


def reach(changes, reader, key):
    return (SINGLE_EGRESS | changes).get(f"{reader}.{key}", '"all"')


def patch_with(changes):
    lines = [f"reads.{reader}.{key} = {reach(changes, reader, key)}" for reader, key in product(KINDS, KINDS)]
    return Patch.parse("own", "\n".join(['refiner = "apart"', 'clause_time = "slot"', *lines]))


def written_out_mask(layout, changes):
    """In upstream's order, row by row."""
    rows = [("static", None)] * layout.head_rows
    rows += [("clause", slot) for slot, count in enumerate(layout.clause_rows) for _ in range(count)]
    rows += [("static", None)] * (layout.slot_rows + layout.audio_rows)
    rows += [("video", slot) for slot in range(layout.slots) for _ in range(layout.slot_rows)]
    meanings = {pair: MEANINGS[reach(changes, *pair)] for pair in product(KINDS, KINDS)}
    return np.array([[meanings[reader, key](k, j) for key, j in rows] for reader, k in rows])


def sha256_of(mask):
    return hashlib.sha256(np.packbits(mask, axis=1)).hexdigest()


def textbook_attention(q, k, v, layout, mask):
    order = layout.engine_order()
    scores = torch.einsum("qhd,khd->hqk", q.double(), k.double()) / q.shape[-1] ** 0.5
    scores = scores.masked_fill(~torch.from_numpy(mask[order][:, order]), -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v.double()).flatten(1)


@pytest.mark.parametrize("pair", ["clause.clause", "clause.video", "video.clause", "video.video"])
def test_every_reach_gives_the_written_out_mask_on_the_kernels_that_are_chosen_for_it(runner, pair):
    qkv = torch.randn(LAYOUT.rows, 3, 2, 16, generator=torch.Generator().manual_seed(0)).unbind(1)
    hardware, profile = runner.model.description.hardware, runner.model.description.profile
    for written in MEANINGS:
        rules, mask = patch_with({pair: written}).rules, written_out_mask(LAYOUT, {pair: written})
        chosen = kernels.Kernels(hardware, profile, rules, 16)
        assert (chosen["attention"] != MASKED) == (written == reach({}, *pair.split(".")))
        ours = Routes(LAYOUT, rules.reads, hardware.device, chosen["merge"]).attend(*qkv, chosen["attention"])
        assert relative_error(ours, textbook_attention(*qkv, LAYOUT, mask)) < 1e-5
        assert LAYOUT.mask_sha256(rules.reads) == sha256_of(mask)


def test_single_egress_is_tuned_however_it_is_spelt():
    assert patch_with({"video.clause": "{ FROM = 0, to = 0 }"}).rules.reads == TUNED_TABLE


def test_no_table_that_is_accepted_leaves_a_row_with_nothing_to_read():
    accepted = 0
    for clause, video in product(MEANINGS, MEANINGS):
        changes = {"video.static": '"none"', "video.clause": clause, "video.video": video}
        try:
            patch_with(changes)
        except h3run.InputError as error:
            assert "video rows must be allowed to read something" in str(error)
        else:
            accepted += 1
            assert written_out_mask(LAYOUT, changes).any(1).all()
    assert accepted == 8 * 8 - 4 * 4  # four of the eight reaches hold the reader's own slot


@pytest.mark.parametrize(
    ("pair", "written", "message"),
    [
        ("video.clause", "{ from = 1, to = -1 }", r"reads\.video\.clause: the window from 1 to -1 has no slot"),
        ("video.clause", "{ from = 0.5 }", r"reads\.video\.clause\.from: should be a valid integer"),
        ("video.clause", "{ to = true }", r"reads\.video\.clause\.to: should be a valid integer"),
        ("video.clause", "{ before = 1 }", "the fields here are from, to"),
        *(("video.clause", written, "or a window such as") for written in ('"past"', "[-1, 1]", "1", "{}")),
        ("static.video", "{ to = 0 }", "no slot of their own"),
        ("video.static", "{ to = 0 }", "no slot of their own"),
        ("static.static", '"own"', "no slot of their own"),
    ],
)
def test_a_reach_that_means_nothing_is_refused(pair, written, message):
    with pytest.raises(h3run.InputError, match=message):
        patch_with({pair: written})


@pytest.mark.parametrize(
    "changes", [NEIGHBOURS, pytest.param(CAUSAL, marks=pytest.mark.slow)], ids=["neighbours", "causal"]
)
def test_a_run_is_the_one_that_the_written_out_mask_gives(runner, monkeypatch, tmp_path, changes):
    windowed = h3run.Runner(TINY, "cpu", patch="neighbours" if changes is NEIGHBOURS else patch_with(changes))
    timeline = small(slots=["W", "W", "J", "W+A+J", "", "L+F", "S"])
    run = windowed.generate(timeline, tmp_path / "a.mp4")
    record = run.read_record()
    layout = record.routing[0].layout.as_layout()
    mask = written_out_mask(layout, changes)
    assert record.mask_sha256 == sha256_of(mask) and record.build.attention_kernel == MASKED
    assert {check.name: check.status for check in h3run.verify(run.video)}["mask"] == "holds"
    ours = one_pass(windowed, timeline)
    assert latents_hashes(run) == [ours.made.latents_sha256]
    assert relative_error(ours.video_latents, one_pass(runner, timeline).video_latents) > 1e-3

    def attend(self, q, k, v, kernel, spare_columns=0):
        attended = textbook_attention(q, k, v, layout, mask).to(q.dtype)
        return torch.nn.functional.pad(attended, (0, spare_columns))

    monkeypatch.setattr(Routes, "attend", attend)
    theirs = one_pass(windowed, timeline)
    assert 0 < relative_error(ours.video_latents, theirs.video_latents) < 1e-5


@pytest.mark.slow
def test_the_check_at_load_and_the_probe_each_refuse_the_tuned_attention_for_a_window(monkeypatch):
    monkeypatch.setattr(kernels, "TUNED_TABLE", load_patch("neighbours").rules.reads)
    assert one_pass(h3run.Runner(TINY, "cpu", patch="neighbours"), small()).made.kernels["attention"] == MASKED
    monkeypatch.setattr(kernels.Kernels, "settle", lambda *_: None)
    with pytest.raises(h3run.RunError, match=r"probe failed.*video slot 0 should give"):
        one_pass(h3run.Runner(TINY, "cpu", patch="neighbours"), small())


def test_the_plan_shows_a_window(cli, tmp_path):
    routes = cli("plan", "--route-slots", "14-16", "--patch", "neighbours", "--json").json["routes"]
    of_clauses = [it for it in routes if (it["reader"], it["key"]) == ("video", "clause")]
    assert [(it["reader_slot"], it["key_slot"]) for it in of_clauses if not it["allowed"]] == [(14, 16), (16, 14)]
    (tmp_path / "own.toml").write_text(patch_with(NEIGHBOURS | {"video.video": "{ to = 0 }"}).text)
    shown = " ".join(cli("plan", "--routes", "--patch", "own.toml").out.split())
    assert "static all none all clause all slot k slot k video all slots k-1 to k+1 slots 0 to k" in shown


def test_a_patch_is_not_dropped_for_a_timeline_with_no_clauses(cli, tmp_path):
    write_json(tmp_path / "t.json", small(clauses=[], num_frames=22, steps=1))
    (tmp_path / "own.toml").write_text(patch_with({"video.video": "{ to = 0 }"}).text)
    for command in (["plan", "t.json", "--routes"], ["generate", "t.json", *ON_TINY]):
        refused = cli(*command, "--patch", "own.toml")
        assert refused.code == 2 and "would not apply" in refused.err
        assert cli(*command, "--patch", "neighbours").code == 0
    assert json.loads(next(tmp_path.glob("*.run.json")).read_text())["mask_sha256"] is None


def test_the_routing_experiment_compares_every_shipped_patch():
    _, definition = load_definition("routing")
    assert [load_patch(arm.patch).name for arm in definition.arms] == ["single_egress", "neighbours", "unrouted"]
