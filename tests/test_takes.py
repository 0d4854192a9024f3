"""One path for every take: what it inherits, from the command, Python and the server."""

import json
import random
import shutil
from pathlib import Path
from threading import Event

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import CASES, ON_TINY, ROOT, TINY, segments, small, write_json
from test_server_parts import client_of

import h3run
from h3run.record.run_files import RunFiles
from h3run.schedule.editing import extended, retaken
from h3run.schedule.planner import plan_from
from h3run.schedule.snap import MAX_SHIFT_FRAMES
from h3run.server import worker
from h3run.server.queue import Queue

LINE = "He says: <d>Hello.</d>"
STORED = ROOT / "tests/fixtures/format-2"


def record_of(video):
    return RunFiles(Path(video)).read_record()


def frame_prompts(record):
    return [prompt for (first, end), prompt in record.prompts for _ in range(first, end)]


def one_second(**fields):
    return small(preset="forward", duration=1, width=32, steps=1, **fields)


def make_next(queue, runner):
    """As the worker would."""
    queue.open_for([model_id for (model_id,) in queue._run("SELECT model_id FROM jobs")], {"identity": runner.identity})
    entry = queue.take_next()
    worker._make(queue, runner, entry.id, Event())
    return queue.get(entry.id)


def as_the_studio_sends(draft):
    bars, seconds = draft["bars"], draft["seconds"]
    own = [{"start": bar["start"], "end": bar["end"], "keys": bar["key"]} for bar in bars]
    if (last := max((bar["end"] for bar in bars), default=0)) < seconds - 0.001:
        own.append({"start": last, "end": seconds, "keys": ""})
    return {"unit": "seconds", "segments": own, **draft["settings"]}


def test_a_retake_leaves_a_later_prompt_where_it_was(runner, tmp_path):
    sun = runner.generate(one_second(prompt=f"Sun. {LINE}"), tmp_path / "shot.mp4")
    rain = runner.extend(sun, preset="back", duration=1, prompt="Rain.")
    retake = runner.extend(rain, at=0.5)
    record = retake.read_record()
    assert record.prompts == [((0, 12), f"Sun. {LINE}"), ((12, 24), "Sun."), ((24, 48), "Rain.")]
    assert record.request.timeline["cues"] == [{"at": 0.5, "seed": 1}, {"at": 1, "prompt": "Rain."}]
    assert [(it["end"], it["keys"]) for it in record.request.timeline["segments"]] == [(1, "W"), (2, "S")]
    assert json.loads(h3run.index(tmp_path).path.read_text().splitlines()[1])["prompt"] == f"Sun. {LINE}"


def test_twenty_retakes_do_not_wear_a_pan_down():
    timeline, cuts = h3run.load_timeline(segments((0, 44, ""), (44, 70, "J"), (70, 124, ""), unit="frames")), []
    for frame in range(2, 41, 2):
        timeline, cuts = retaken(timeline, frame, cuts), [*cuts, frame]
        assert abs(plan_from(timeline, frame).frame_keys().count("J") - 26) <= 3


HOLDS = st.lists(st.tuples(st.integers(9, 60), st.sampled_from(["W", "J", "S+L", ""])), min_size=1, max_size=4)


def keys_of(holds):
    return [keys for frames, keys in holds for _ in range(frames)]


def timeline_of(holds, form):
    fields = {"frames": keys_of(holds), "pooling": "snap"}
    if form == "segments":
        ends = [sum(frames for frames, _ in holds[: index + 1]) for index in range(len(holds))]
        fields = segments(
            *((end - frames, end, keys) for end, (frames, keys) in zip(ends, holds, strict=True)), unit="frames"
        )
    return h3run.load_timeline(fields)


@given(HOLDS, st.lists(st.tuples(st.floats(0, 1), st.none() | HOLDS), max_size=8), st.data())
def test_however_a_shot_is_edited_no_key_moves_further_than_one_snap(first, edits, data):
    forms = st.sampled_from(["segments", "frames"])
    timeline, cuts = timeline_of(first, data.draw(forms)), []
    told = h3run.plan(timeline).frame_keys()
    asked = (keys_of(first) + [""] * 124)[: len(told)]
    for where, holds in edits:
        cut = max(1, int(where * (len(asked) - (holds is None))))
        if holds:
            timeline, asked = (
                extended(timeline, cut, timeline_of(holds, data.draw(forms))),
                asked[:cut] + keys_of(holds),
            )
        else:
            timeline = retaken(timeline, cut, cuts)
        told, cuts = told[:cut] + plan_from(timeline, cut).frame_keys()[cut:], [*(it for it in cuts if it < cut), cut]
        assert len(told) == len(asked)
        for frame in range(cut, len(told)):
            assert told[frame] in asked[max(cut, frame - MAX_SHIFT_FRAMES) : frame + MAX_SHIFT_FRAMES + 1]


@pytest.mark.parametrize("seed", range(3))
def test_the_command_python_the_server_and_its_drafts_plan_the_same_passes(cli, runner, caching, tmp_path, seed):
    draw, queue = random.Random(seed), Queue(tmp_path / "server")
    client, scene = client_of(queue), f"Scene 0. {LINE}"

    def actions():
        middle = round(draw.uniform(0.3, 0.6), 2)
        return segments((0, middle, draw.choice("WS")), (middle, 1, draw.choice("JL")))

    def passes_of(video):
        record = record_of(video)
        return record.clauses, [(made.frames, made.prompt, made.seed) for made in record.result.passes]

    def on_the_server(route, **fields):
        client.post(f"/v1/videos{route}", json=fields).raise_for_status()
        return make_next(queue, runner).id

    timeline = actions() | {"prompt": scene, "width": 32, "height": 32, "steps": 1, "cues": [{"at": 0.75}]}
    image = CASES / "wide.png"
    video = runner.generate(timeline, tmp_path / "0.mp4", first_frame=image).video
    form = {"timeline": json.dumps(timeline)}
    client.post("/v1/videos", data=form, files={"input_reference": image.read_bytes()}).raise_for_status()
    job = make_next(queue, runner).id
    scenes, changes = ["Scene 0."] * 24, {0}
    for number in range(1, 4):
        cut = draw.choice([len(scenes), draw.randrange(1, len(scenes))])
        later = actions() if cut == len(scenes) or draw.random() < 0.4 else None
        prompt = draw.choice([None, f"Scene {number}."])
        if later:
            inherited = scenes[min(cut, len(scenes) - 1)]
            scenes, changes = scenes[:cut] + [inherited] * 24, {frame for frame in changes if frame <= cut}
        if prompt:
            until = min([frame for frame in changes if frame > cut], default=len(scenes))
            scenes[cut:until], changes = [prompt] * (until - cut), changes | {cut}

        given = [*([write_json(tmp_path / "later.json", later)] if later else []), "--at", cut / 24]
        flags = ["--scene-prompt", prompt] if prompt else []
        assert cli("extend", video, *given, *flags, "--out", "command.mp4", "--overwrite", *ON_TINY).code == 0
        video = runner.extend(video, later, tmp_path / f"{number}.mp4", at=cut / 24, prompt=prompt).video
        if not later and not prompt:
            draft = client.get(f"/v1/videos/{job}/draft", params={"frames": cut, "retake": True}).json()
            drafted = on_the_server("/extensions", video=job, at=cut / 24, timeline=as_the_studio_sends(draft))
            assert passes_of(queue.files(drafted).video) == passes_of(video)
        job = on_the_server("/extensions", video=job, at=cut / 24, timeline=later, prompt=prompt)
        assert passes_of(tmp_path / "command.mp4") == passes_of(video) == passes_of(queue.files(job).video)
        prompts = frame_prompts(record_of(video))
        assert [prompt.removesuffix(f" {LINE}") for prompt in prompts] == scenes
        assert [LINE in made.prompt for made in record_of(video).all_passes][:2] == [True, False]
        assert sum(LINE in made.prompt for made in record_of(video).all_passes) == 1
        assert not [check for check in h3run.verify(video) if check.status == "fails"]


def test_a_runner_with_other_settings_refuses_until_that_is_meant(runner, tmp_path):
    bare = h3run.Runner(TINY, "cpu", checkpoint="none", patch="unrouted")
    first = bare.generate(small(steps=1), tmp_path / "a.mp4")
    with pytest.raises(h3run.InputError, match=r"`checkpoint` and `patch`.*`allow_different_weights`"):
        runner.extend(first, {"slots": ["W"] * 7})
    second = runner.extend(first, {"slots": ["W"] * 7}, allow_different_weights=True)
    third = runner.extend(runner.extend(second, {"slots": ["W"] * 7}), at=2).read_record()
    made_by = [(it.frames, it.build.lora_sha256) for it in third.parent.builds]
    assert made_by == [((0, 22), None), ((22, 48), runner.build.lora_sha256)]


def test_the_server_refuses_a_take_on_other_settings_until_that_is_meant(runner, tmp_path):
    client = client_of(queue := Queue(tmp_path))
    form, files = (
        {"timeline": json.dumps(small(first_frame=None))},
        {"input_reference": (CASES / "wide.png").read_bytes()},
    )
    client.post("/v1/videos", data=form, files=files)
    job = make_next(queue, h3run.Runner(TINY, "cpu", checkpoint="none")).id
    queue.worker_state = {}
    client.post("/v1/videos/extensions", json={"video": job, "at": 0.5}).raise_for_status()  # while the model loads
    assert "`checkpoint`" in make_next(queue, runner).error["message"]
    refused = client.post("/v1/videos/extensions", json={"video": job, "at": 0.5}).json()["error"]
    assert refused["param"] == "allow_different_weights"
    assert client.get(f"/v1/videos/{job}/draft?frames=12").json()["other_settings"] == ["checkpoint"]
    client.post("/v1/videos/extensions", json={"video": job, "at": 0.5, "allow_different_weights": True})
    assert make_next(queue, runner).status == "completed"


def test_a_moved_lora_is_found_by_its_hash_and_keeps_its_strength(cli, tmp_path):
    (old := tmp_path / "old/loras").mkdir(parents=True)
    shutil.copy(TINY / "lora.safetensors", old / "style.safetensors")
    flags = ["--lora", f"{old / 'style.safetensors'}:0.1", "--out", "old/videos/a.mp4"]
    assert cli("generate", write_json(tmp_path / "t.json", small(steps=1)), *ON_TINY, *flags).code == 0
    new, wanted = (tmp_path / "old").rename(tmp_path / "new"), record_of(tmp_path / "new/videos/a.mp4").build.loras

    def extend(*flags):
        return cli("extend", "new/videos/a.mp4", "--at", 0.5, "--out", "b.mp4", "--overwrite", *flags)

    assert "style.safetensors:0.1" in extend().err and record_of("b.mp4").build.loras == wanted
    assert cli("replay", "new/videos/a.mp4", "--json").json["identical"]
    renamed = (new / "loras/style.safetensors").rename(new / "videos/renamed.safetensors")
    assert extend().code == 0
    elsewhere = renamed.rename(tmp_path / "elsewhere.bin")
    assert "Give it as --lora" in extend().err
    assert extend("--lora", elsewhere).code == 0 and record_of("b.mp4").build.loras == wanted
    assert extend("--lora", f"{elsewhere}:1").code == 0 and record_of("b.mp4").build.loras[0].strength == 1

    # The recorded name now holds other values.
    content = bytearray(elsewhere.read_bytes())
    content[-4] ^= 1
    (new / "loras/style.safetensors").write_bytes(content)
    refused = extend()
    assert refused.code == 2 and "for --lora" in refused.err and "--allow-different-weights" in refused.err
    assert extend("--allow-different-weights").code == 0 and record_of("b.mp4").parent.builds[0].build.loras == wanted


def test_takes_number_themselves_and_the_same_one_is_not_made_twice(runner, tmp_path):
    shot = runner.generate(small(steps=1), tmp_path / "shot.mp4")
    first, second, again = (runner.extend(shot, at=at) for at in (0.5, 0.25, 0.5))
    child = runner.extend(first, at=0.75, overwrite=True)
    names = [run.video.stem for run in (first, second, again, child)]
    assert names == ["shot-take", "shot-take2", "shot-take", "shot-take3"] and again.status == "skipped"
    assert runner.extend(shot, at=0.125, overwrite=True).video == first.video


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(STORED, tmp_path / "stored")


def test_a_take_of_format_2_gets_one_timeline_and_goes_on(cli, stored):
    record, waving = record_of(stored / "take.mp4"), "the man waves his hand slowly at the camera"
    assert (record.upgraded_from, record.cuts, record.seed) == (2, [72, 93], 5)
    told = [slot.clause for slot in h3run.plan(record.timeline).frame_slots()]
    assert told == [slot.clause for slot in record.whole_plan().frame_slots()]
    assert (told[0], set(told[72:93]), len(told)) == ("the man walks forward, camera follows him", {waving}, 117)
    assert cli("verify", stored / "take.mp4").code == 0

    assert cli("extend", stored / "take.mp4", "--at", 1, *ON_TINY, "--out", "again.mp4").code == 0
    again = record_of("again.mp4")
    assert [prompt for _, prompt in again.prompts] == [f"A man. {LINE}", "A man.", "Rain."]
    assert [slot.clause for slot in again.whole_plan().frame_slots()][60:] == told[60:]


@pytest.mark.parametrize("name", ["speech", "take"])
def test_a_video_of_format_2_replays_with_the_passes_that_it_had(cli, stored, name):
    assert cli("verify", stored / f"{name}.mp4").code == 0
    assert cli("replay", stored / f"{name}.mp4", *ON_TINY, "--out", "again.mp4").code == 0
    then, now = (record_of(video) for video in (stored / f"{name}.mp4", "again.mp4"))
    passes = [[(it.frames, it.prompt, it.seed) for it in record.result.passes] for record in (then, now)]
    assert passes[0] == passes[1] and then.clauses == now.clauses and cli("verify", "again.mp4").code == 0


def test_a_finished_video_of_format_2_is_not_made_again(runner, stored):
    timeline, before = record_of(stored / "speech.mp4").request.timeline, (stored / "speech.run.json").read_bytes()
    assert runner.generate(timeline, stored / "speech.mp4", first_frame=CASES / "wide.png").status == "skipped"
    assert (stored / "speech.run.json").read_bytes() == before
