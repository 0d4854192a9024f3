import json

import numpy as np
import pytest
from support import segments, write_json

import h3run


def slot_keys(timeline):
    return [slot.keys for slot in h3run.plan(timeline).slots]


def converted(cli, tmp_path, content, *flags):
    if isinstance(content, str):
        (path := tmp_path / "in.csv").write_text(content, encoding="utf-8", newline="")
    else:
        path = write_json(tmp_path / "in.json", content)
    return cli("convert", path, *flags)


def test_t8(cli, tmp_path):
    content = [{"start_latent": 0, "end_latent": 6, "keys": ["d"]}, {"start_latent": 6, "end_latent": 37}]
    assert slot_keys(converted(cli, tmp_path, content).json) == ["D"] * 6 + [""] * 31


def test_lightx2v_keeps_its_overlaps_its_pooling_and_its_settings(cli, tmp_path):
    spans = [{"start_frame": 0, "end_frame": 10, "keys": ["W"]}, {"start_frame": "8", "end_frame": 18, "keys": "L+F"}]
    result = converted(cli, tmp_path, {"num_frames": 22, "infer_steps": 8, "attn_type": "x", "world_segments": spans})
    assert slot_keys(result.json) == ["W", "W", "W+L+F", "W+L+F", "L+F", "L+F", ""]
    assert result.json["steps"] == 8 and "attn_type" in result.err


@pytest.mark.parametrize("keys", ["w,j", "W J", "w+j", ["W", "J"], {"W": True, "J": True, "S": False}])
def test_lightx2v_key_spellings_and_empty_segments_that_add_nothing(cli, tmp_path, keys):
    spans = [{"start_frame": 0, "end_frame": 22, "keys": []}, {"start_frame": 5, "end_frame": 9, "keys": keys}]
    assert slot_keys(converted(cli, tmp_path, {"world_segments": spans}).json)[:4] == ["", "", "W+J", ""]


def test_abot_drops_no_frame_and_says_which_keys_it_cannot_keep(cli, tmp_path):
    frames = [
        {"keys": {"W": True, "J": index == 4, "Q": index < 3, "E": False, "Space": False}} for index in range(300)
    ]
    result = converted(cli, tmp_path, {"fps": 30, "frames": frames})
    assert h3run.plan(result.json).num_frames == 240
    assert slot_keys(result.json)[:3] == ["W", "W+J", "W"]
    assert "no Q key" in result.err and "3 of 300" in result.err and "Space" not in result.err


@pytest.mark.parametrize(
    ("key", "words"), [("A", "strafes left"), ("D", "strafes right"), ("J", "pans left"), ("L", "pans right")]
)
def test_no_converter_swaps_left_and_right(cli, tmp_path, key, words):
    for content in (
        [{"start_latent": 0, "end_latent": 37, "keys": [key]}],
        {"world_segments": [{"start_frame": 0, "end_frame": 124, "keys": key}]},
        {"fps": 30, "frames": [{"keys": {key: True}}] * 30},
        f"0,5,{key}\n",
    ):
        assert words in h3run.plan(converted(cli, tmp_path, content).json).clauses[1]


@pytest.mark.parametrize(
    "text",
    [
        "start,end,keys\n0,1.5,W\n1.5,3,S+J\n",
        "0,1.5,w\n1.5,3,j+s",
        "\ufeffStart;End;Keys\r\n0;1,5;W\r\n;;\r\n1,5;3;S,J\r\n",
        'My run\n\nkeys\tnote\tStart (s)\tEnd (s)\nW\thello\t0\t1.5\n"S+J"\t\t1.5\t3\n',
        "start,end,keys,camera\n0,1.5,W,\n1.5,3,S,pan-left\n",
        "start,end,movement,camera\n0,1.5,forward\n1.5,3,back,J\n",
        "start;end;keys\n0:00;0:01,5;W\n0:01.5;00:00:03;S+J\n",
        "12:00:00 AM,00:01.5,W\n00:01.5,12:00:03 AM,S+J\n",
        'start, end, keys,\n0, 1.5, W,\n1.5, 3.0, "S,J",\n',
    ],
)
def test_csv_as_spreadsheets_save_it(cli, tmp_path, text):
    assert converted(cli, tmp_path, text).json == segments((0, 1.5, "W"), (1.5, 3, "S+J"))


def test_csv_counts_seconds_unless_told(cli, tmp_path):
    assert converted(cli, tmp_path, "start_frame,end_frame,keys\n0,9,W").json["unit"] == "frames"
    told = converted(cli, tmp_path, "0,90,W", "--unit", "frames", "--fps", 30).json
    assert (told["unit"], told["fps"]) == ("frames", 30)


@pytest.mark.parametrize(
    ("content", "flags", "words"),
    [
        ([{"start": 0, "end": 2, "keys": "W"}], [], "say which with --unit"),
        ({"frames": [{"keys": {"W": True}}]}, [], "say it with --fps"),
        ({"fps": 30, "frames": [{"keys": {"W": True}}]}, ["--fps", 60], "file's own fps is 30"),
        ("start;end;keys\n0;1,234;W", [], "line 2: '1,234' could mean 1234 or 1.234"),
        ("start,end,keys\n0,1,W,J", [], "line 2: has more than 3 cells"),
        ("start,end,keys\n0,1,W\n1,2,X", [], "line 3: keys: unknown key 'X'"),
        ("start,end,keys\n#N/A,1,W\n1,2,S", [], "line 2: start: "),
        ("start_ms,end_ms,keys\n0,100,W", [], "must both count seconds, frames or slots"),
        ("start_frame,end_frame,keys\n0,9,W", ["--unit", "seconds"], "file's own unit is frames"),
        ([{"start_latent": 0, "end_latent": 2, "key": "W"}], [], "[0]: should have"),
        ("start,end,keys,unit\n0,9,W,frames\n9,10,S,seconds", [], "line 3: the unit is 'seconds', but elsewhere"),
        ("start,end,keys,unit\n0,9,W,ms", [], "not 'ms'"),
        ("start,end,keys,speed\n0,9,J,fast", [], "the column 'speed' has 'fast', which looks like an action"),
        ("start_frame,end_frame,keys\n0,0:02,W", [], "minutes and seconds, but the unit is frames"),
        ([["W"]] * 37, [], "frames, or one pass's slots: say which with --unit"),
        ([{"move": "jump", "view": "no-op"}], [], "[0]: move: 'jump' is not an action"),
        ({"size": [64, 32], "target_width": 64, "world_segments": []}, [], "but target_width is 64"),
        ({"nodes": [{"type": "KSampler"}]}, [], "but has 0"),
        ({"preset": "back"}, [], "an h3run timeline already"),
    ],
)
def test_what_could_be_read_two_ways_is_asked_not_guessed(cli, tmp_path, content, flags, words):
    result = converted(cli, tmp_path, content, *flags)
    assert (result.code, result.out) == (2, "") and words in result.err


@pytest.mark.parametrize("name", ["plan", "generate"])
def test_other_commands_name_the_command_to_run(cli, tmp_path, name):
    write_json(tmp_path / "my run.json", [{"start_latent": 0, "end_latent": 37}])
    result = cli(name, "my run.json")
    assert result.code == 2 and "h3run convert 'my run.json'" in result.err


def test_a_csvs_further_columns_are_read_or_named(cli, tmp_path):
    (path := tmp_path / "excel.csv").write_bytes(
        "Straße\nfps;30\nstart;end;keys;unit;Größe\n0;48;W;frames;süß\n".encode("cp1252")
    )
    result = cli("convert", path)
    assert result.json == segments((0, 48, "W"), unit="frames", fps=30)
    assert (
        "above the header were not carried over: 1." in result.err and "columns were not carried over: Gr" in result.err
    )
    assert converted(cli, tmp_path, "1:02.5,1:00:00,W").json == segments((62.5, 3600, "W"))


def test_lightx2vs_size_no_segments_and_further_fields(cli, tmp_path):
    assert converted(cli, tmp_path, {"size": [480, 832], "world_segments": []}).json == {
        "height": 480,
        "width": 832,
        "preset": "still",
    }
    result = converted(cli, tmp_path, [{"start_frame": 0, "end_frame": 9, "keys": "W", "label": "go"}])
    assert slot_keys(result.json)[:4] == ["W"] * 3 + [""] and "label" in result.err


def test_t8s_node_in_a_saved_workflow(cli, tmp_path):
    def node(keys, mode):
        listed = json.dumps([{"start_latent": 0, "end_latent": 37, "keys": keys}])
        return {"type": "MiniMaxH3WorldActionTimelineT8Advanced", "mode": mode, "widgets_values": ["custom", listed]}

    workflow = {"nodes": [{"type": "KSampler"}, node(["S"], 4), node(["D"], 0)]}
    assert slot_keys(converted(cli, tmp_path, workflow).json) == ["D"] * 37


def test_lists_with_an_entry_for_each_frame(cli, tmp_path):
    assert slot_keys(converted(cli, tmp_path, [["W"], ["W", "J"], []]).json)[:3] == ["W", "W+J", ""]
    assert slot_keys(converted(cli, tmp_path, [["W"], []] * 18 + [["S"]], "--unit", "slots").json) == ["W", ""] * 18 + [
        "S"
    ]
    ticks = [{"move": "go forward", "view": "turn left"}] + [{"move": "no-op", "view": "turn right"}] * 21
    assert slot_keys(converted(cli, tmp_path, ticks).json) == ["W+J"] + ["L"] * 6


def test_upstreams_action_matrix_finds_f_slot_by_slot(cli, tmp_path):
    def keys(matrix):
        np.save(tmp_path / "actions.npy", matrix.astype(np.float32))
        return cli("convert", tmp_path / "actions.npy")

    matrix = np.zeros((22, 17))
    matrix[:, 7], matrix[5:9, 0], matrix[3, 4] = 1, 1, 1  # J, W, Q
    # Slot 0 shares slot 1's yaw. Slot 2's mean is just enough, slot 3's not, and slot 4's cancels.
    matrix[:, 12] = [0, *[1.2] * 4, *[-0.9] * 4, 3, 0, 0, 0, 2, 2, -2, -2, 2, *[0.5] * 4]
    result = keys(matrix)
    assert slot_keys(result.json) == ["J+F", "J+F", "W+J+F", "J", "J", "J", "J"] and "no Q key" in result.err
    assert "[frames, 17]" in keys(matrix[:, :9]).err and "row 0: each key should be 0 or 1" in keys(matrix / 2).err


def test_actions_as_text_in_a_file_or_a_flag(cli, tmp_path):
    (path := tmp_path / "was.txt").write_text("0-2 Forward\r\n1 - 3: j, fast;\n")
    text, expected = "0-2: forward; 1-3: pan-left fast", segments((0, 2, "W"), (1, 3, "J+F"))
    assert cli("convert", path).json == cli("convert", "--actions", text).json == expected
    held = write_json(tmp_path / "t.json", {"preset": "back", "duration": 9})
    assert cli("plan", held, "--actions", text, "--json").json["clauses"] == h3run.plan(expected).clauses
    assert "--actions: '2: forward': should be a start and an end" in cli("plan", "--actions", "2: forward").err
    assert cli("plan", "--actions", text, "--action-preset", "back").code == 2
