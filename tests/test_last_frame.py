"""A video that ends on a picture. tests/test_reference.py compares what is computed with upstream."""

import base64
import json
import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import CASES, ON_TINY, latents_hashes, names_in, request_for, segments, small, write_json
from test_server_parts import client_of
from test_takes import make_next

import h3run
from h3run.model.modulation import FIRST_FRAME_LINE
from h3run.model.sequence import RowInputs
from h3run.parallel.group import ALONE
from h3run.routing.merge import PLAIN
from h3run.server.queue import Queue

END = CASES / "end-tall.png"


def statuses(video):
    return {check.name: check.status for check in h3run.verify(video)}


def passes_with_it(run):
    return [seen.pass_index for seen in run.read_record().routing if seen.layout.last_vision_rows]


@given(st.integers(125, 1000), st.integers(0, 1000))
def test_a_whole_pass_ends_on_the_last_frame(frames, cue):
    timeline = segments((0, 60, "W"), (60, frames, "J"), unit="frames")
    timeline |= {"cues": [{"at": cue / 24, "prompt": "Rain."}]} if cue < frames - 123 else {}
    planned, without = h3run.plan(timeline | {"last_frame": END}), h3run.plan(timeline)
    assert (planned.chain[-1].frames, planned.chain[-1].pass_frames) == ((frames - 123, frames), 124)
    assert (planned.num_frames, planned.passes) == (frames, without.passes)
    assert planned.frame_keys()[:57] + planned.frame_keys()[63:] == ["W"] * 57 + ["J"] * (frames - 63)


def test_a_short_last_pass_is_as_long_as_it_is_shown_or_is_refused_with_the_times_that_fit():
    with pytest.raises(h3run.InputError, match=r"lasts 3.00 s: make that 2.333 or 3.041 s"):
        h3run.plan({"preset": "forward", "duration": 3, "last_frame": END})
    assert h3run.plan({"preset": "forward", "duration": 3.041, "last_frame": END}).pass_frames == 73
    with pytest.raises(h3run.InputError, match=r"0.875 or 1.583 s, or move its cue or cut to 6.416 or 7.125 s"):
        h3run.plan({"preset": "forward", "duration": 8, "cues": [{"at": 7}], "last_frame": END})
    planned = h3run.plan({"preset": "forward", "duration": 7.875, "cues": [{"at": 7}], "last_frame": END})
    assert [it.pass_frames for it in planned.chain] == [124, 124, 22] and planned.chain[-1].shown == range(1, 22)


def test_its_rows_have_the_first_frames_timestep(runner):
    runner.load()
    layout, model = request_for(runner, small(last_frame=END)).branches[0].layout, runner.model
    lines = RowInputs(model.transformer.module, layout, model.rules, torch.device("cpu"), PLAIN, ALONE)._lines
    rows = [*range(layout.head_rows, layout.head_rows + 2 * layout.slot_rows)]
    assert (lines == FIRST_FRAME_LINE).nonzero().flatten().tolist() == rows


def test_it_is_recorded_verified_replayed_and_replaced(cli, tmp_path):
    (tmp_path / "in").mkdir()
    shutil.copy(END, tmp_path / "in/end.png")
    timeline = write_json(tmp_path / "in/t.json", small(last_frame="end.png"))
    generate = ("generate", timeline, *ON_TINY, "--out", "out/v.mp4")
    assert "The last frame is" in cli(*generate).err and "already finished" in cli(*generate).err
    assert "differs in: last_frame" in cli(*generate, "--last-frame", CASES / "end-wide.png").err
    assert "last_frame gone.png does not exist" in cli(*generate, "--last-frame", "gone.png").err

    moved = shutil.move(tmp_path / "out", tmp_path / "moved")
    assert statuses(moved / "v.mp4")["last frame"] == "holds" and "fails" not in statuses(moved / "v.mp4").values()
    assert cli("replay", "moved/v.mp4", "--out", "again.mp4", "--json").json["identical"]
    shutil.copy(moved / "v.first-frame.png", moved / "v.last-frame.png")
    assert statuses(moved / "v.mp4")["last frame"] == "fails"
    assert "is not the last frame" in cli("replay", "moved/v.mp4").err
    assert cli("replay", "moved/v.mp4", "--last-frame", END, "--json").json["identical"]

    plain = ("generate", write_json(tmp_path / "plain.json", small()), *ON_TINY, "--out", "again.mp4", "--overwrite")
    assert "is an input" in cli(*plain, "--first-frame", "again.last-frame.png").err
    assert cli(*plain).code == 0 and not (tmp_path / "again.last-frame.png").exists()


def test_only_the_last_pass_has_it_and_only_a_retake_inherits_it(runner, tmp_path):
    timeline = small(preset="forward", num_frames=56, cues=[{"at": 35 / 24}], width=32, steps=1)
    run, plain = runner.generate(timeline, tmp_path / "v.mp4", last_frame=END), runner.generate(timeline, tmp_path)
    assert passes_with_it(run) == [1] and latents_hashes(run)[0] == latents_hashes(plain)[0]
    retake = runner.extend(run, at=35 / 24)
    assert retake.read_record().request.last_frame_sha256 == run.read_record().request.last_frame_sha256
    extension = runner.extend(retake, preset="back", num_frames=22)
    assert (passes_with_it(retake), passes_with_it(extension)) == ([0], [])
    assert not any("fails" in statuses(it.video).values() for it in (run, retake, extension))
    (tmp_path / "v.last-frame.png").unlink()
    with pytest.raises(h3run.InputError, match=r"v\.last-frame\.png is missing"):
        runner.extend(run, at=35 / 24)


def test_the_server_takes_only_the_image_itself(runner, tmp_path):
    client, timeline = client_of(queue := Queue(tmp_path)), small(first_frame=None, preset="forward", num_frames=39)
    files, inside = {"input_reference": END.read_bytes()}, f"data:;base64,{base64.b64encode(END.read_bytes()).decode()}"
    for route, fields in (("", {"input_reference": inside}), ("/extensions", {"video": "video_0"})):
        for naming in ({"last_frame": str(END)}, {"timeline": timeline | {"last_frame": str(END)}}):
            assert "opens no path" in client.post(f"/v1/videos{route}", json=fields | naming).json()["error"]["message"]

    form = {"timeline": json.dumps(timeline)}
    client.post("/v1/videos", data=form, files=files | {"last_frame": END.read_bytes()}).raise_for_status()
    job = make_next(queue, runner).id
    assert "no last frame" in client.get(f"/v1/videos/{job}/draft?frames=18&retake=true").json()["notes"][0]
    downloaded = client.get(f"/v1/videos/{job}/timeline").json()
    made = queue.files(job).read_record()
    assert runner.render(downloaded).record.result.passes[0].latents_sha256 == made.result.passes[0].latents_sha256

    client.post("/v1/videos/extensions", json={"video": job, "seconds": 0.875, "last_frame": inside}).raise_for_status()
    assert make_next(queue, runner).status == "completed"
    client.post("/v1/videos/extensions", json={"video": job, "at": 0.75}).raise_for_status()
    client.delete(f"/v1/videos/{job}").raise_for_status()
    retake = queue.files(make_next(queue, runner).id)
    assert retake.read_record().request.last_frame_sha256 == made.request.last_frame_sha256
    assert not [name for name in names_in(tmp_path) if job in name]
