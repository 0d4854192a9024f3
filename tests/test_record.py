import json
import shutil

import numpy as np
import pytest
from support import CASES, ON_TINY, ROOT, TINY, segments, small, write_json

import h3run
from h3run.record import video as mp4
from h3run.record.outputs import RunFiles
from h3run.record.record import parse_record

av = pytest.importorskip("av")
STORED = ROOT / "tests/fixtures/format-1"


@pytest.fixture
def made(runner, tmp_path):
    runner.generate(small(slots=["W", "S+J"] * 3 + ["A"], prompt="A café, 雨天; a=b \\ #1"), tmp_path / "v.mp4")
    return RunFiles(tmp_path / "v.mp4")


def statuses(video):
    return {check.name: check.status for check in h3run.verify(video)}


def test_verify_holds_and_an_own_model_is_not_checked(cli, made):
    checks = {check["name"]: check["status"] for check in cli("verify", made.video, "--json").json["checks"]}
    assert checks == dict.fromkeys(["video", "record", "first frame", "clauses", "mask"], "holds") | {
        "pin": "not checked"
    }


@pytest.mark.parametrize(
    ("place", "value", "check"),
    [
        (["result", "video_sha256"], "0" * 64, "video"),
        (["result", "ended"], "yesterday", "record"),
        (["request", "first_frame_sha256"], "0" * 64, "first frame"),
        (["clauses", 3], "the man jumps", "clauses"),
        (["request", "timeline", "slots", 0], "D", "clauses"),
        (["seed"], 9, "clauses"),
        (["mask_sha256"], "0" * 64, "mask"),
        (["routing", 0, "layout", "head_rows"], 99, "mask"),
        (["routing", 0, "layout", "head_rows"], 10**12, "mask"),
        (["request", "timeline", "width"], 96, "mask"),
        (["build", "patch_sha256"], "0" * 64, "mask"),
        (["build", "pinned"], True, "pin"),
    ],
)
def test_verify_notices_a_changed_record(cli, made, place, value, check):
    part = record = json.loads(made.record.read_text(encoding="utf-8"))
    for step in place[:-1]:
        part = part[step]
    part[place[-1]] = value
    write_json(made.record, record)
    assert statuses(made.video)[check] == "fails" and cli("verify", made.video).code == 1


@pytest.mark.parametrize("damage", [lambda good: good[:-1] + b"!", lambda good: good[:100]])
def test_verify_notices_a_changed_video(made, damage):
    made.video.write_bytes(damage(made.video.read_bytes()))
    assert statuses(made.video)["video"] == "fails"


def test_the_record_travels_inside_the_video_even_through_a_remux(cli, made, tmp_path):
    with av.open(str(made.video)) as source, av.open(str(tmp_path / "alone.mp4"), "w") as copy:
        copy.metadata.update(source.metadata)
        stream = copy.add_stream_from_template(source.streams.video[0])
        for packet in source.demux(video=0):
            if packet.size:
                packet.stream = stream
                copy.mux(packet)
    assert RunFiles(tmp_path / "alone.mp4").read_record() == made.read_record().with_result(video_sha256=None)
    assert statuses(tmp_path / "alone.mp4").items() >= {"video": "not checked", "mask": "holds"}.items()
    assert cli("verify", "alone.mp4").code == 0


def test_an_hours_record_fits_inside_a_video(made, tmp_path):
    text = '{"format": 1, "slots": "' + "雨" * 4_000_000 + '"}'
    mp4.join(
        tmp_path / "long.mp4",
        [mp4.Piece(made.video.read_bytes(), range(22), np.zeros((2, 3200), np.float32))],
        32000,
        text,
    )
    assert mp4.embedded_record(tmp_path / "long.mp4") == text


def within(stored, opened):
    """Whether all that was stored is there, with the same value."""
    if isinstance(stored, dict):
        return all(name in opened and within(value, opened[name]) for name, value in stored.items())
    if isinstance(stored, list):
        return len(stored) == len(opened) and all(map(within, stored, opened))
    return stored == opened


def test_a_record_holds_its_plan_as_the_command_prints_it(cli, runner, tmp_path):
    timeline = write_json(tmp_path / "t.json", small(**segments((0.1, 1, "W"), (1.05, 2, "S")), steps=1))
    record = runner.generate(timeline, tmp_path / "v.mp4").read_record()
    assert record.plan.model_dump(mode="json") == cli("plan", timeline, "--json").json
    assert record.plan.as_plan() == h3run.plan(timeline)


def test_a_stored_record_of_format_1_opens_whole_and_verifies():
    stored = (STORED / "chained.run.json").read_text(encoding="utf-8")
    record = parse_record(stored)
    assert within(json.loads(stored), record.model_dump(mode="json"))
    passes = [(made.prompt, made.frames, made.reused) for made in record.result.passes]
    assert passes == [("A man in a café.", (0, 124), None), ("A man in a café.", (124, 132), None)]
    assert (record.parent, record.build.loras, record.build.processes) == (None, [], 1)
    assert list(statuses(STORED / "chained.mp4").values()) == ["holds"] * 5 + ["not checked"]


def test_a_stored_record_of_format_1_replays(cli):
    assert cli("replay", STORED / "chained.mp4", "--out", "again.mp4", *ON_TINY, "--json").json["status"] == "ok"


@pytest.mark.parametrize(
    ("text", "words"), [('{"format": 3}', "upgrade"), ("{", "not valid JSON"), ("[]", "not an h3run")]
)
def test_a_record_that_cannot_be_read_says_why(cli, made, text, words):
    made.record.write_text(text)
    result = cli("verify", made.video)
    assert result.code == 2 and words in result.err


def test_replay_is_bit_for_bit_after_a_move_with_the_originals_gone(cli, tmp_path):
    (source := tmp_path / "source").mkdir()
    shutil.copy(CASES / "tall.png", source)
    shutil.copy(ROOT / "patches/unrouted.toml", source / "own.toml")
    timeline = write_json(source / "t.json", small(first_frame="tall.png", cfg_scale=2, seed=4))
    cli("generate", timeline, *ON_TINY, "--patch", source / "own.toml", "--out", "old/v.mp4", "--save-latents")
    shutil.rmtree(source)
    (tmp_path / "old").rename(tmp_path / "new")

    result = cli("replay", "new/v.mp4", "--out", "again.mp4", "--save-latents", "--json").json
    assert (result["identical"], result["differences"]) == (True, [])
    assert (tmp_path / "again.latents.safetensors").read_bytes() == (
        tmp_path / "new/v.latents.safetensors"
    ).read_bytes()


def test_replay_names_what_differs_and_refuses_other_weights(cli, made, own_model):
    record = json.loads(made.record.read_text(encoding="utf-8"))
    record["build"]["packages"]["torch"] = "1.0"
    write_json(made.record, record)
    assert "torch was 1.0" in cli("replay", made.video, "--model", own_model).err

    config = own_model / "scheduler/scheduler_config.json"
    config.write_text(config.read_text().replace("12.0", "5.0"))
    refused = cli("replay", made.video, "--model", own_model, "--out", "b.mp4")
    assert refused.code == 2 and "scheduler/scheduler_config.json" in refused.err
    told = cli("replay", made.video, "--model", own_model, "--out", "b.mp4", "--allow-different-weights", "--json").json
    assert not told["identical"] and any("weights_sha256" in difference for difference in told["differences"])


def test_replay_needs_the_same_first_frame_and_spares_the_original(cli, made):
    assert "cannot replace its original" in cli("replay", made.video, "--out", made.video, "--overwrite").err
    made.first_frame.unlink()
    assert "--first-frame" in cli("replay", made.video).err
    assert "is not the first frame" in cli("replay", made.video, "--first-frame", CASES / "tall.png").err
    assert cli("replay", made.video, "--first-frame", CASES / "wide.png", "--model", TINY, "--json").json["identical"]
