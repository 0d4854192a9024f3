import base64
import io
import json
import shutil

import numpy as np
import pytest
from PIL import Image
from support import CASES, ON_TINY, ROOT, TINY, segments, small, write_json

import h3run
from h3run.media import video as mp4
from h3run.record.record import before_any_path, parse_record
from h3run.record.run_files import RunFiles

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
        (["result", "passes", 0, "seed"], 1, "clauses"),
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


def remuxed(video, path, change=lambda stream: None, frames=slice(None)):
    """The same packets and tags in another file, as `ffmpeg -c copy` makes it."""
    with av.open(str(video)) as source, av.open(str(path), "w") as copy:
        copy.metadata.update(source.metadata)
        streams = {stream.type: copy.add_stream_from_template(stream) for stream in source.streams}
        change(streams["video"])
        packets = [packet for packet in source.demux() if packet.size]
        pictures = [packet for packet in packets if packet.stream.type == "video"]
        for packet in pictures[frames] + [packet for packet in packets if packet.stream.type == "audio"]:
            packet.stream = streams[packet.stream.type]
            copy.mux(packet)
    return path


def test_by_default_no_video_holds_a_word_of_its_users_and_none_holds_a_path(cli, tmp_path):
    model = shutil.copytree(TINY, tmp_path / "alice smith/model")
    timeline = write_json(tmp_path / "t.json", small(prompt="A secret."))
    request = ["generate", timeline, "--model", model, "--checkpoint", model / "lora.safetensors", "--overlay"]
    assert cli(*request, "--out", "plain.mp4").code == cli(*request, "--out", "with.mp4", "--embed-record").code == 0
    videos = {path.name: path.read_bytes() for path in tmp_path.glob("*.mp4")}
    assert len(videos) == 4 and not any(b"alice" in content for content in videos.values())
    assert [name for name, content in videos.items() if b"secret" in content or b"the man" in content] == ["with.mp4"]
    assert cli("verify", "plain.mp4").code == cli("verify", "with.mp4").code == 0
    assert "has no record inside it" in cli(*request, "--out", "plain.mp4", "--embed-record").err


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ("cannot write to /home/alice smith/out: full", "cannot write to …"),
        ("the checkpoint 'C:\\Users\\alice\\a' is", "the checkpoint '…"),
        ("see https://example.org/a/b, 1/2 and/or this", "see https://example.org/a/b, 1/2 and/or this"),
    ],
)
def test_an_error_that_is_passed_on_ends_before_any_path(message, shown):
    assert before_any_path(message).removesuffix(" (the rest names a local file)") == shown


@pytest.fixture
def with_record(runner, tmp_path):
    return runner.generate(small(), tmp_path / "whole/v.mp4", embed_record=True).video


def test_an_embedded_record_travels_through_a_remux(cli, with_record, tmp_path):
    alone, beside = remuxed(with_record, tmp_path / "alone.mp4"), RunFiles(with_record).read_record()
    assert RunFiles(alone).read_record() == beside.without_paths().with_result(video_sha256=None)
    assert statuses(alone).items() >= {"video": "holds", "mask": "holds"}.items() and cli("verify", alone).code == 0
    assert h3run.evaluate(alone).evidence[1].standing == "cleared"


@pytest.mark.parametrize("change", ["cut", "flipped", "half the file"])
def test_a_changed_video_is_not_taken_for_the_one_in_its_embedded_record(cli, with_record, tmp_path, change):
    path = tmp_path / "changed.mp4"
    if change == "cut":
        remuxed(with_record, path, frames=slice(21))
    elif change == "flipped":
        remuxed(with_record, path, lambda stream: stream.set_display_rotation(0, hflip=True))
    else:
        path.write_bytes(with_record.read_bytes()[:-10_000])
    assert statuses(path)["video"] == "fails" and cli("verify", path).code == 1
    assert cli("evaluate", path).code == 2


def test_an_old_video_alone_still_reads_but_cannot_be_vouched_for(cli, tmp_path):
    alone = shutil.copy(STORED / "chained.mp4", tmp_path)
    assert statuses(alone).items() >= {"video": "not checked", "clauses": "holds"}.items()
    assert cli("verify", alone).code == 1 and h3run.evaluate(alone).evidence[1].standing == "not checked"
    assert statuses(remuxed(alone, tmp_path / "cut.mp4", frames=slice(100)))["video"] == "fails"


def test_a_colon_in_a_videos_name_is_no_protocol(cli, tmp_path):
    timeline = write_json(tmp_path / "t.json", small())
    assert cli("generate", timeline, *ON_TINY, "--out", "take-07:08.mp4", "--overlay").code == 0
    assert cli("verify", "take-07:08.mp4").code == 0


COLOURS = [(200, 30, 40), (20, 180, 60), (30, 60, 220), (240, 220, 20), (40, 40, 40), (128, 128, 128)]
PIXELS_OF_A_VIDEO = """async ([source, places]) => {
    const video = Object.assign(document.createElement("video"), {src: source, muted: true});
    await new Promise((shown) => { video.requestVideoFrameCallback(shown); video.play(); });
    const canvas = new OffscreenCanvas(video.videoWidth, video.videoHeight).getContext("2d");
    canvas.drawImage(video, 0, 0);
    return places.map((x) => [...canvas.getImageData(x, 10, 1, 1).data].slice(0, 3));
}"""


@pytest.mark.parametrize(("width", "height"), [(384, 96), (1344, 768)])
def test_a_browser_shows_the_models_own_colours(browser, tmp_path, width, height):
    band = width // len(COLOURS)
    frames = np.broadcast_to(np.repeat(np.array(COLOURS, np.uint8), band, axis=0), (4, height, width, 3))
    with mp4.SilentWriter(silent := io.BytesIO(), width, height) as writer:
        writer.add(np.ascontiguousarray(frames))
        writer.finish()
    mp4.join(
        tmp_path / "v.mp4",
        [mp4.Piece(silent.getvalue(), range(4))],
        mp4.Soundtrack(32000, [np.zeros((2, 5333), np.float32)]),
    )
    source = "data:video/mp4;base64," + base64.b64encode((tmp_path / "v.mp4").read_bytes()).decode()
    with browser.new_page(offline=True) as page:
        shown = page.evaluate(PIXELS_OF_A_VIDEO, [source, list(range(band // 2, width, band))])
    assert np.abs(np.array(shown) - COLOURS).max() <= 3


def test_a_video_is_encoded_as_well_as_upstreams(made):
    with av.open(str(made.video)) as file:
        assert b"crf=10.0" in made.video.read_bytes() and file.streams.audio[0].codec_context.bit_rate > 150_000


def encoded(frames):
    with mp4.SilentWriter(silent := io.BytesIO(), *frames.shape[2:0:-1]) as writer:
        writer.add(frames)
        writer.finish()
    return silent.getvalue()


def test_the_same_frames_give_the_same_bytes_whatever_the_cpu(monkeypatch):
    """The code that varied from run to run is picked by the CPU, so the result must equal that of plain C."""
    scene = Image.fromarray(np.random.default_rng(0).integers(0, 255, (32, 256, 3), np.uint8)).resize((640, 192))
    frames = np.ascontiguousarray([np.asarray(scene)[:96, shift : shift + 160] for shift in range(22)])
    files = {encoded(frames) for _ in range(10)}
    monkeypatch.setitem(mp4._H264, "x264-params", f"asm=0:{mp4._H264.get('x264-params', '')}")
    assert files == {encoded(frames)}


def test_a_take_copies_the_pictures_that_an_earlier_release_encoded(runner, tmp_path):
    old = ROOT / "tests/fixtures/format-2/embedded.mp4"
    take = runner.extend(
        old, out=tmp_path / "take.mp4", preset="back", duration=1, steps=1, allow_different_weights=True
    ).video

    def pictures(path):
        with av.open(str(path)) as file:
            return [(bytes(it), it.decode()[0].to_ndarray().tobytes()) for it in file.demux(video=0) if it.size]

    kept, whole = pictures(old), pictures(take)
    assert whole[: len(kept)] == kept and len(whole) == len(kept) + 24


def test_an_hours_record_fits_inside_a_video(made, tmp_path):
    text = '{"format": 1, "slots": "' + "雨" * 4_000_000 + '"}'
    mp4.join(
        tmp_path / "long.mp4",
        [mp4.Piece(made.video.read_bytes(), range(22))],
        mp4.Soundtrack(32000, [np.zeros((2, 3200), np.float32)]),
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
    assert record.whole_plan() == h3run.plan(timeline)


def test_a_stored_record_of_format_1_opens_whole_and_verifies():
    stored = (STORED / "chained.run.json").read_text(encoding="utf-8")
    record = parse_record(stored)
    assert within(json.loads(stored), record.model_dump(mode="json") | {"format": record.upgraded_from})
    passes = [(made.prompt, made.frames, made.reused) for made in record.result.passes]
    assert passes == [("A man in a café.", (0, 124), None), ("A man in a café.", (124, 132), None)]
    assert (record.parent, record.build.loras, record.build.processes) == (None, [], 1)
    assert list(statuses(STORED / "chained.mp4").values()) == ["holds"] * 5 + ["not checked"]


def test_a_stored_record_of_format_2_opens_whole_verifies_and_replays(cli):
    files = RunFiles(ROOT / "tests/fixtures/format-2/embedded.mp4")
    stored = json.loads(files.record.read_text(encoding="utf-8"))
    del stored["record_sha256"]
    assert within(stored | {"format": 3, "upgraded_from": 2}, files.read_record().model_dump(mode="json"))
    assert list(statuses(files.video).values()) == ["holds"] * 5 + ["not checked"]
    # It was made by an earlier mini.
    for command in (["replay", files.video], ["extend", files.video, "--at", 0.5]):
        command += ["--out", f"{command[0]}.mp4"]
        assert "--allow-different-weights" in cli(*command).err
        assert cli(*command, "--allow-different-weights").code == cli("verify", command[-1]).code == 0


def test_a_stored_record_of_format_1_replays(cli):
    assert cli("replay", STORED / "chained.mp4", "--out", "again.mp4", *ON_TINY, "--json").json["status"] == "ok"


@pytest.mark.parametrize(
    ("text", "words"), [('{"format": 4}', "upgrade"), ("{", "not valid JSON"), ("[]", "not an h3run")]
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


def test_a_second_replay_does_not_pass_off_the_first(cli, made):
    assert "denoise: done" in cli("replay", made.video).err
    second = cli("replay", made.video)
    assert second.code == 2 and "bit for bit" not in second.err and "--overwrite" in second.err
    assert "denoise: done" in cli("replay", made.video, "--overwrite").err


def test_replay_needs_the_same_first_frame_and_spares_the_original(cli, made):
    assert "would replace" in cli("replay", made.video, "--out", made.video, "--overwrite").err
    made.first_frame.unlink()
    assert "--first-frame" in cli("replay", made.video).err
    assert "is not the first frame" in cli("replay", made.video, "--first-frame", CASES / "tall.png").err
    assert cli("replay", made.video, "--first-frame", CASES / "wide.png", "--model", TINY, "--json").json["identical"]
