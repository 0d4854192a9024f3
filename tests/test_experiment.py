import csv
import json
import math
import re
import shutil
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
from pages import RIGHTMOST
from scipy import stats
from support import EXAMPLES, ON_MINI, ROOT, TINY, fail_on_call

from h3run.reports.figures import write_figures
from h3run.runner import one_pass
from h3run.verdicts.measure import measure

pytestmark = pytest.mark.usefixtures("measuring_once")

SHIPPED = sorted(path.stem for path in (ROOT / "configs/experiments").glob("*.toml"))
HOSTILE = '</script><script>window.hacked = 1</script><img src=x onerror="window.hacked = 1"> {{ 7 * 7 }} & "so"'
OWN = """
title = "Left or <i>right</i>"
seeds = [0, 1]

[[arms]]
name = "left"
actions.slots = ["J+F", "J+F", "J+F", "J+F", "J+F", "J+F", "K", "K", "K", "K", "K", "K"]

[[arms]]
name = "right"
actions = { preset = "pan-right-fast", num_frames = 39 }
"""


TWO_SCENES = """
title = "Two scenes"
seeds = [0, 1]
steps = 1
width = 32
height = 32
scenes = [{ name = "a" }, { name = "b", prompt = "Rain." }]
arms = [{ name = "one", actions = { preset = "pan-left", num_frames = 22 } }, { name = "two", steps = 2 }]
"""


@pytest.fixture(autouse=True)
def _no_figures(monkeypatch):
    """Each takes a tenth of a second. The tests that look at them put this back."""
    monkeypatch.setattr("h3run.reports.report.write_figures", lambda *_: None)


def rows_of(folder):
    with (folder / "results.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def experiment(cli, tmp_path):
    (tmp_path / "own.toml").write_text(OWN)

    def run(name="own.toml", *flags, prompt="Lights."):
        inputs = ["--first-frame", EXAMPLES / "lights.png", "--scene-prompt", prompt]
        return cli("experiment", name, *inputs, *ON_MINI, "--steps", 1, "--json", *flags)

    return run


@pytest.mark.parametrize("name", SHIPPED)
def test_every_shipped_experiment_can_be_planned(experiment, cli, name):
    counts = experiment(name, "--seed", 0, "--dry-run").json
    assert counts["to_make"] == len(counts["arms"]) > 1 and name in cli("experiment").out


@pytest.mark.parametrize("name", ["pan-reversal", "profiles", "lost-turn"])
@pytest.mark.slow
def test_shipped_experiments_of_each_kind_run(experiment, tmp_path, name):
    results = experiment(name, "--seed", 0, "--width", 64, "--height", 32).json
    assert len(results["arms"]) > 1 and (tmp_path / results["report"]).is_file()
    for arm in results["arms"]:
        assert sum(arm["counts"].values()) == 1 and arm["counts"]["run failed"] == 0
        assert arm["against"] is None or arm["runs"][0]["difference"]["psnr"] is not None


def test_criteria_are_stored_first_and_changing_them_makes_a_new_experiment(experiment, tmp_path, monkeypatch):
    denoise, stored_by_then = one_pass.denoise, []

    def watched(*arguments):
        stored_by_then.append(len(list(tmp_path.glob("own-*/experiment.json"))))
        return denoise(*arguments)

    monkeypatch.setattr(one_pass, "denoise", watched)
    first = experiment().json
    assert stored_by_then == [1] * 4
    assert experiment().json == first and len(stored_by_then) == 4  # it resumes

    (tmp_path / "own.toml").write_text(OWN + "\n[criteria]\nleast_turn = 9\n")
    second = experiment().json
    assert second["sha256"] != first["sha256"] and second["arms"][1]["counts"]["fail"] == 2
    kept = json.loads((tmp_path / first["report"]).with_name("results.json").read_text())
    assert kept["arms"] == first["arms"]


QUESTION = """
title = "Do steps matter?"
prompt = "Lights."
steps = 1
width = 64
height = 32
scenes = [{ name = "lights", first_frame = "a.png" }, { first_frame = "a.png", prompt = "Rain." }]
arms = [
    { name = "one", actions = { preset = "pan-left", num_frames = 22 } },
    { name = "two", steps = 2 },
    { name = "guided", cfg_scale = 2 },
]
"""


def test_a_file_with_its_own_scenes_and_nothing_made_twice(cli, tmp_path):
    (tmp_path / "in").mkdir()
    shutil.copy(EXAMPLES / "lights.png", tmp_path / "in/a.png")
    (tmp_path / "in/q.toml").write_text(QUESTION)

    def run(*flags):
        return cli("experiment", "in/q.toml", *ON_MINI, "--json", *flags).json

    assert run("--dry-run")["to_make"] == 6 and not list(tmp_path.glob("q-*"))
    first = run()
    folder = (tmp_path / first["report"]).parent
    timelines = [
        json.loads((folder / it["record"]).read_text())["request"]["timeline"]
        for arm in first["arms"]
        for it in arm["runs"]
    ]
    assert [(it["prompt"], it["steps"], it["cfg_scale"]) for it in timelines] == [
        (prompt, *arm) for arm in ((1, 1), (2, 1), (1, 2)) for prompt in ("Lights.", "Rain.")
    ]
    assert first["arms"][0]["stretches"][0]["asked"] == "pans left slowly"

    (tmp_path / "in/q.toml").write_text(QUESTION.replace("Do steps", "Does anything"))
    assert run("--dry-run", "--seeds", "0-1").items() >= {"passes": 12, "to_make": 6}.items()
    assert "0 made, 6 already finished" in cli("experiment", "in/q.toml", *ON_MINI).err
    assert "Does anything" in (tmp_path / first["report"]).read_text()
    assert cli("experiment", "in/q.toml", "--dry-run", "--json").json["to_make"] == 6  # with no weights at hand


@pytest.mark.usefixtures("no_measuring")
def test_results_fit_to_print_from_minis_own_scene(cli, tmp_path, monkeypatch):
    """The camera is told, not measured, so that the numbers are known. The last run breaks."""
    speeds = iter([10, 12, 11, -30, 13, -10, -20])

    def panning(video, frames, *rest):
        camera = np.tile([math.radians(next(speeds)), 0, 0, 0], (frames, 1))
        return replace(measure(video, frames, *rest), camera=camera, texture=np.ones(frames))

    monkeypatch.setattr("h3run.verdicts.evaluate.measure", panning)
    monkeypatch.setattr("h3run.reports.report.write_figures", write_figures)
    fail_on_call(monkeypatch, one_pass, "denoise", 8, OSError(5, "Input/output error"))
    (tmp_path / "q.toml").write_text(TWO_SCENES)
    printed = cli("experiment", "q.toml", *ON_MINI).out
    [folder] = tmp_path.glob("q-*")
    assert "75% (30% to 95%)" in printed and "25% (5% to 70%)" in printed and "-50 (-79 to +14)" in printed
    request = json.loads((folder / "one/a-seed0.run.json").read_text())["request"]
    assert request["timeline"]["prompt"] == "Coloured lights at night."

    comparison = json.loads((folder / "results.json").read_text())["arms"][1]["comparison"]
    [pan] = [it for it in comparison["speeds"] if it["is_notable"]]
    low, high = stats.ttest_rel([13, -10, -20], [10, 12, 11]).confidence_interval()
    assert pan["speed"] == "pan_left_deg_per_s" and comparison["pass_rate"]["n"] == 4
    assert pan["difference"] == pytest.approx({"value": -50 / 3, "low": low, "high": high, "n": 3})
    assert f"pan left, °/s: -16.7 ({low:.1f} to +{high:.1f})" in (folder / "report.html").read_text(encoding="utf-8")

    rows = rows_of(folder)
    assert [it["pan_left_deg_per_s"] for it in rows] == ["10.0", "12.0", "11.0", "-30.0", "13.0", "-10.0", "-20.0", ""]
    expected = {
        "arm": "two",
        "against": "one",
        "scene": "b",
        "seed": "0",
        "end_frame": "22",
        "keys": "J",
        "verdict": "fail",
    }
    assert rows[6].items() >= expected.items()
    assert rows[7]["outcome"] == "run failed" and "Input/output error" in rows[7]["reason"]

    words = {it.stem: "".join(ElementTree.parse(it).getroot().itertext()) for it in folder.glob("figures/*.svg")}
    assert words.keys() == {"pass-rates", "pass-rate-differences", "motion-one", "motion-two", "pixel-difference-two"}
    assert "two − one" in words["pass-rate-differences"] and "runs: 3" in words["motion-two"]
    assert all("not H3-World" in it for it in words.values())


def test_minis_words_do_not_go_with_another_picture_or_model(cli):
    for flags in ([*ON_MINI, "--first-frame", EXAMPLES / "lights.png"], ["--model", TINY]):
        assert "needs your picture and words" in cli("experiment", "one-slot", *flags, "--dry-run").err


@pytest.mark.usefixtures("no_measuring")
def test_a_reworded_arm_keeps_its_keys(cli, tmp_path):
    (tmp_path / "q.toml").write_text(TWO_SCENES.replace("steps = 2", 'wording.pan_left = "swings left"'))
    results = cli("experiment", "q.toml", *ON_MINI, "--seed", 0, "--scene-prompt", "Lights.", "--json").json
    report, clause = tmp_path / results["report"], "the man stands still, camera swings left slowly"
    assert [(it["keys"], it["clause"]) for it in rows_of(report.parent)] == [
        ("J", clause.replace("swings", "pans")),
        ("J", clause),
    ]
    assert results["arms"][1]["stretches"][0]["asked"] == "pans left slowly"
    slots = json.loads(re.search(r'id="slots".*?>(.*?)</script>', report.read_text(encoding="utf-8"))[1])
    assert {(it["told"], it["clause"]) for it in slots["two"]} == {("J", clause)}


@pytest.mark.usefixtures("no_measuring")
def test_a_clause_in_the_csv_is_never_a_formula(cli, tmp_path):
    clauses = ["=1+1", "+A1", "-2+3", "@SUM(A1)", 'he says "no", é', "a=b", "a=b"]
    arm = f'[[arms]]\nname = "own"\nactions.clauses = {json.dumps(clauses)}'
    (tmp_path / "q.toml").write_text(f'title = "Own"\nsteps = 1\nwidth = 32\nheight = 32\n{arm}')
    assert cli("experiment", "q.toml", *ON_MINI).code == 0
    rows = rows_of(next(tmp_path.glob("q-*")))
    assert [it["clause"] for it in rows] == [*(f"'{it}" for it in clauses[:4]), *clauses[4:6]]


@pytest.mark.parametrize("with_figures", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_failed_runs_stay_in_the_counts(experiment, tmp_path, monkeypatch, with_figures):
    if with_figures:
        monkeypatch.setattr("h3run.reports.report.write_figures", write_figures)
    result = experiment("own.toml", "--cfg-scale", "1e39")
    results = json.loads(result.out)
    assert result.code == 1 and [arm["counts"]["run failed"] for arm in results["arms"]] == [2, 2]
    assert "not finite" in (tmp_path / results["report"]).read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ('patch = "unrouted"', "changes actions and patch"),
        ('[[arms]]\nname = "same"', "changes nothing"),
        ('[[arms]]\nname = "same"\nprofile = "exact"', "is the same as left"),
        ('[[arms]]\nname = "../up"\nprofile = "fp8"', "arms[2].name"),
        ('[[arms]]\nname = "x"\nactions = { preset = "back", seed = 3 }', "cannot set 'seed'"),
        ('[[arms]]\nname = "x"\nactions.preset = "back"', "equally long"),
        ('[[arms]]\nname = "x"\nwording = "second-person"', "unknown wording"),
        ("[criteria]\nleast_trun = 1", "least_turn"),
        ("= oops", "line 13"),
    ],
)
def test_a_bad_experiment_is_refused(experiment, tmp_path, more, words):
    (tmp_path / "own.toml").write_text(OWN + "\n" + more)
    result = experiment()
    assert result.code == 2 and words in result.err and not list(tmp_path.glob("own-*"))


@pytest.mark.parametrize("embedded", [True, False])
@pytest.mark.slow
def test_the_report_in_a_browser(experiment, browser, tmp_path, monkeypatch, embedded):
    from playwright.sync_api import expect

    if not embedded:
        monkeypatch.setattr("h3run.reports.report._MOST_EMBEDDED_BYTES", 0)
    report = tmp_path / experiment(prompt=HOSTILE).json["report"]
    if embedded:
        report = shutil.copy(report, tmp_path / "sent alone.html")

    with browser.new_page(offline=True) as page:
        errors, requests = [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(report.as_uri())
        assert page.text_content("#prompt") == HOSTILE and page.text_content("h1") == "Left or <i>right</i>"

        page.select_option("#seed", "1")
        card = page.locator('.runs:visible [data-arm="left"]')
        assert json.loads(card.locator("pre").text_content())["seed"] == 1
        expect(card.locator("kbd.told")).to_have_text(["J", "F"])
        page.fill("#scrub", "30")
        expect(card.locator(".clause")).to_have_text("the man stands still, camera tilts up")
        times = "[...document.querySelectorAll('.runs:not([hidden]) video')].map(video => video.currentTime * 24)"
        assert page.evaluate(times) == pytest.approx([30.5, 30.5], abs=0.01)

        page.fill("#scrub", "0")
        page.click("#play")
        page.wait_for_function(f"{times}.every(frame => frame > 8)")
        assert page.evaluate("window.hacked") is None and not errors
        assert all(url.startswith(("file:", "data:")) for url in requests)

        page.goto("about:blank")
        page.go_back()
        expect(page.locator("#seed")).to_have_value("1")
        expect(page.locator(".runs:visible")).to_have_attribute("data-seed", "1")
        page.set_viewport_size({"width": 390, "height": 800})
        assert page.evaluate(RIGHTMOST) <= 390


def test_a_report_holds_no_local_path(cli, tmp_path, monkeypatch):
    model = shutil.copytree(ROOT / "h3run/mini", tmp_path / "alice/model")
    fail_on_call(monkeypatch, one_pass, "denoise", 2, OSError(5, "Input/output error", str(model)))
    flags = ["--first-frame", EXAMPLES / "lights.png", "--scene-prompt", "Lights.", "--steps", 1, "--seed", 0]
    cli(
        "experiment",
        "one-slot",
        *flags,
        "--model",
        model,
        "--checkpoint",
        model / "lora.safetensors",
        "--device",
        "cpu",
    )
    for name in ("report.html", "results.json"):
        text = next(tmp_path.glob(f"one-slot-*/{name}")).read_text()
        assert "Input/output error" in text and "alice" not in text
