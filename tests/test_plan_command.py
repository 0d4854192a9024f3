import os
import sys

import pytest
from PIL import Image
from support import EXAMPLES, command, run_process, write_json

import h3run


def test_json_is_the_python_plan(cli):
    path = EXAMPLES / "segments.json"
    assert cli("plan", path, "--json").json == h3run.plan(path).model_dump(mode="json")


def test_plan_imports_nothing_heavy():
    result = run_process([sys.executable, "-X", "importtime", "-m", "h3run", "plan", EXAMPLES / "segments.json"])
    imported = {line.rpartition("|")[2].strip() for line in result.err.splitlines()}
    assert result.code == 0 and "pydantic" in imported
    assert not imported & {"torch", "matplotlib", "cv2", "av", "huggingface_hub"}


def test_idle_stop_held_and_cancelled_all_look_different(cli, tmp_path):
    path = write_json(tmp_path / "t.json", {"slots": [None, "", "W", None, None, "W+S", "W"], "gaps": "hold"})
    lines = cli("plan", path).out.splitlines()
    for row, words in zip(lines[3:8], ["(idle)", "stop", "W", "W (held)", "W+S → nothing"], strict=True):
        assert f"  {words}  " in row
    assert lines[6].startswith("3–4") and "0.38–0.71" in lines[6] and "[9, 17)" in lines[6]
    assert any("W and S cancel" in line for line in lines)
    assert len(cli("plan", path, "--slots").out.splitlines()) == len(lines) + 1


def test_flags_override_as_in_generate(cli):
    planned = cli("plan", EXAMPLES / "slots.json", "--action-preset", "back", "--num-frames", 22, "--json").json
    assert planned["clauses"] == ["the man walks backward, camera follows him"] * 7
    assert cli("plan", EXAMPLES / "frames.json", "--strict").code == 2


def test_routes_come_from_the_patch_file(cli):
    def forbidden(*flags):
        routes = cli("plan", "--route-slots", "14-15", "--json", *flags).json["routes"]
        return {tuple(route.values())[:4] for route in routes if not route["allowed"]}

    across = [("clause", "clause"), ("clause", "video"), ("video", "clause")]
    assert forbidden() == {("static", None, "clause", slot) for slot in (14, 15)} | {
        (reader, slot, key, 29 - slot) for reader, key in across for slot in (14, 15)
    }
    assert forbidden("--patch", "unrouted") == set()
    assert "from key to reader" in (text := cli("plan", "--routes").out) and "indirectly" in text
    assert cli("plan", "--route-slots", 37).code == 2


@pytest.mark.parametrize(("name", "shows_red"), [("frames", True), ("segments", False), ("long", False)])
def test_the_plot_marks_lost_keys_in_red(cli, tmp_path, name, shows_red):
    assert cli("plan", EXAMPLES / f"{name}.json", "--plot", "p.png").code == 0
    image = Image.open(tmp_path / "p.png").convert("RGB")
    above_legend = image.crop((0, 0, image.width, image.height - 50))
    colours = {colour for _, colour in above_legend.getcolors(10**6)}
    assert (0x1F, 0x6F, 0xD0) in colours and ((0xD1, 0x34, 0x2F) in colours) == shows_red


def test_a_missing_image_does_not_stop_a_plan_but_is_named(cli, tmp_path):
    result = cli("plan", write_json(tmp_path / "t.json", {"preset": "back", "first_frame": "gone.png"}))
    assert result.code == 0 and "gone.png does not exist" in result.out


def test_a_clause_cannot_steer_the_terminal(cli, tmp_path):
    result = cli("plan", write_json(tmp_path / "t.json", {"clauses": ["[red]\x1b[2J", "b\nc"]}))
    assert "[red]\\x1b[2J" in result.out and "b\\nc" in result.out and "\x1b" not in result.out


def test_a_locale_without_unicode_still_gets_the_table():
    result = run_process(command("plan", EXAMPLES / "frames.json"), env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert result.code == 0 and "W,W,S,S" in result.out


def test_presets(cli):
    assert {"preset": "back", "keys": "S", "clause": "the man walks backward, camera follows him"} in cli(
        "presets", "--json"
    ).json


@pytest.mark.parametrize(
    ("fields", "words"),
    [({"width": 2048, "height": 2048}, "pixels"), ({"width": 4096, "num_frames": 481}, "video rows in one pass")],
)
def test_plan_refuses_the_sizes_that_generate_refuses(cli, tmp_path, fields, words):
    result = cli("plan", write_json(tmp_path / "t.json", {"preset": "back", **fields}))
    assert result.code == 2 and words in result.err


@pytest.mark.parametrize("command", [[], ["plan"], ["generate"]])
def test_help_shows_no_type_after_a_flag(cli, command):
    assert "--help" in (shown := cli(*command, "--help").out) and "bool" not in shown.lower()
