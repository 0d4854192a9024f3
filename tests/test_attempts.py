"""Passes that are made again until they follow their keys."""

import json
from threading import Event

import pytest
from support import CASES, ON_TINY, TINY, latents_hashes, segments, small, write_json
from test_server_parts import client_of
from test_takes import make_next

import h3run
from h3run.caches import PASSES
from h3run.model.text_encoder import TextEncoder
from h3run.runner import chain
from h3run.server.queue import Queue

TWO_PASSES = small(**segments((0, 8, "W"), (8, 22, "J"), unit="frames"), num_frames=22, cues=[{"at": 0.5}], steps=1)


class Judge:
    """Gives its answers in turn, and the same one again for the same frames."""

    def __init__(self):
        self.answers, self.given, self.told = [], {}, []

    def __call__(self, frames, clauses):
        self.told.append(clauses)
        if (key := frames.tobytes()) not in self.given:
            self.given[key] = self.answers.pop(0)
        return self.given[key]


@pytest.fixture
def judge(monkeypatch):
    monkeypatch.setattr("h3run.verdicts.passes.judge_pass", judge := Judge())
    return judge


@pytest.fixture
def seeds_made(monkeypatch):
    seeds, make_pass = [], chain.make_pass
    monkeypatch.setattr(
        chain, "make_pass", lambda model, **it: seeds.append(it["request"].seed) or make_pass(model, **it)
    )
    return seeds


def verdicts(record):
    return [[attempt.verdict for attempt in made.attempts] for made in record.result.passes]


def test_the_first_that_does_not_fail_is_kept_or_else_the_best(cli, judge, seeds_made, tmp_path):
    judge.answers = [("fail", 0.9), ("undecidable", 0.5), ("fail", 0.1), ("fail", 0.3), ("fail", 0.2)]
    generate = ("generate", write_json(tmp_path / "t.json", TWO_PASSES | {"seed": 7}), *ON_TINY, "--out", "v.mp4")
    result = cli(*generate, "--attempts", 3)
    assert result.code == 0 and result.err.count("still does not follow") == 1
    assert "The pass from 0.50 to 0.92 s still does not follow its keys after 3 attempts" in result.err
    record = h3run.Run("ok", tmp_path / "v.mp4", None).read_record()
    assert verdicts(record) == [["fail", "undecidable"], ["fail"] * 3]
    assert [it.seed for made in record.result.passes for it in made.attempts] == seeds_made
    assert seeds_made[0] == 7 and len(set(seeds_made)) == 5
    assert [made.seed for made in record.result.passes] == (kept := [seeds_made[1], seeds_made[3]])
    walk, pan = record.clauses[0], record.clauses[-1]
    assert (judge.told[0], judge.told[-1]) == ([walk] * 9 + [pan] * 3, [pan] * 11)  # only what is shown

    assert "already finished" in cli(*generate, "--attempts", 3).err and "differs in: attempts" in cli(*generate).err
    del seeds_made[:], judge.told[:]
    assert cli("replay", "v.mp4", "--json").json["identical"] and (seeds_made, judge.told) == (kept, [])
    assert verdicts(h3run.Run("ok", tmp_path / "v-replay.mp4", None).read_record()) == verdicts(record)
    assert cli("verify", "v.mp4").code == cli("verify", "v-replay.mp4").code == 0


def test_a_stopped_run_repeats_no_attempt_and_the_cache_changes_nothing(runner, judge, seeds_made, caching, tmp_path):
    judge.answers, cancel = [("fail", 0), ("fail", 0), ("pass", 1), ("fail", 0), ("pass", 1)], Event()

    def stop_in_the_third(*_):
        if len(seeds_made) == 3:
            cancel.set()

    with pytest.raises(h3run.Cancelled):
        runner.generate(
            TWO_PASSES, tmp_path / "a.mp4", attempts=4, reuse=False, progress=stop_in_the_third, cancel=cancel
        )
    resumed = runner.generate(TWO_PASSES, tmp_path / "a.mp4", attempts=4, reuse=False)
    assert len(seeds_made) == 6 and seeds_made[2] == seeds_made[3]
    fresh = runner.render(TWO_PASSES, attempts=4)
    cached = runner.generate(TWO_PASSES, tmp_path / "b.mp4", attempts=4)
    assert (len(seeds_made), cached.reused_passes) == (11, 2) and latents_hashes(cached) == latents_hashes(resumed)
    assert verdicts(fresh.record) == verdicts(cached.read_record()) == [["fail", "fail", "pass"], ["fail", "pass"]]


def test_attempts_encode_their_text_once(judge, monkeypatch):
    judge.answers, calls, encode = [("fail", 0)] * 3, [], TextEncoder.encode
    monkeypatch.setattr(TextEncoder, "encode", lambda *given: calls.append(1) or encode(*given))
    video = h3run.Runner(TINY, "cpu").render(small(cfg_scale=2), attempts=3)
    assert verdicts(video.record) == [["fail"] * 3] and len(calls) == 1


def test_the_real_judge_keeps_a_pass_with_no_keys_and_one_attempt_judges_nothing(runner):
    once, judged = (runner.render(small(clauses=[], num_frames=22), attempts=it) for it in (1, 4))
    assert (verdicts(once.record), verdicts(judged.record)) == ([[]], [["undecidable"]])
    assert (once.frames == judged.frames).all()


def test_a_take_and_a_manifest_have_attempts_and_an_experiment_has_none(cli, judge, tmp_path):
    judge.answers = [("fail", 0), ("pass", 1)] * 2
    (tmp_path / "m.jsonl").write_text(json.dumps(small(id="a")))
    assert cli("generate", "m.jsonl", *ON_TINY, "--attempts", 2).code == 0
    assert cli("extend", "a.mp4", "--at", 0.5, "--attempts", 2).code == 0
    record = h3run.Run("ok", tmp_path / "a-take.mp4", None).read_record()
    assert [len(made.attempts) for made in record.all_passes] == [2, 2]
    assert "would bias it" in cli("experiment", "reversal", "--attempts", 2).err
    assert "from 1 to 20, not 0" in cli("generate", "m.jsonl", *ON_TINY, "--attempts", 0).err


def test_a_job_tells_of_a_pass_that_still_fails_and_its_attempts_go_with_it(runner, judge, monkeypatch, tmp_path):
    judge.answers, client = [("fail", 0)] * 2, client_of(queue := Queue(tmp_path))
    monkeypatch.setattr(PASSES, "root", queue.own_folder)

    def send(attempts, **fields):
        form = {"timeline": json.dumps(small(first_frame=None, **fields)), "attempts": attempts}
        return client.post("/v1/videos", data=form, files={"input_reference": (CASES / "wide.png").read_bytes()})

    assert "as much work as 40 passes" in send(20, preset="forward", duration=10, width=832, height=480, steps=50).text
    send(2).raise_for_status()
    job = make_next(queue, runner).id
    assert "after 2 attempts" in client.get(f"/v1/videos/{job}").json()["notes"][-1]
    client.delete(f"/v1/videos/{send(1).json()['id']}").raise_for_status()  # which drops what no job needs
    assert len(list(queue.own_folder.rglob("*.safetensors"))) == 2
    client.delete(f"/v1/videos/{job}").raise_for_status()
    assert not list(queue.own_folder.rglob("*.safetensors"))
