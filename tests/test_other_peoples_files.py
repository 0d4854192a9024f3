"""A run never touches a file that h3run did not write for its video."""

import shutil

import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from support import CASES, ON_TINY, ROOT, names_in, small, write_json

import h3run
from h3run.record.run_files import RunFiles
from h3run.runner import one_pass

QUICK, TALL = small(steps=1), small(steps=1, first_frame=str(CASES / "tall.png"))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def users_file(path):
    if path.suffix == ".json":
        write_json(path, QUICK)
    elif path.suffix == ".safetensors":
        save_file({"video": torch.zeros(1, 24, 7, 2, 4), "audio": torch.zeros(2, 32, 37)}, path)
    else:
        shutil.copyfile(
            CASES / "tall.png" if path.suffix == ".png" else ROOT / "tests/fixtures/format-1/chained.mp4", path
        )


@pytest.mark.parametrize("overwrite", [[], ["--overwrite"]])
@pytest.mark.parametrize("suffix", ["run.json", "first-frame.png", "latents.safetensors", "overlay.mp4", "MP4"])
def test_a_file_with_a_name_that_the_run_would_write_refuses_it(cli, tmp_path, suffix, overwrite):
    users_file(tmp_path / f"v.{suffix}")
    timeline, before = write_json(tmp_path / "t.json", QUICK), contents(tmp_path)
    result = cli("generate", timeline, *ON_TINY, "--out", "v.mp4", "--save-latents", "--overlay", *overwrite)
    assert result.code == 2 and f"v.{suffix}" in result.err and contents(tmp_path) == before


def test_files_with_names_that_the_run_does_not_write_stay_through_a_replacement_or_a_failure(runner, tmp_path):
    runner.generate(QUICK, tmp_path / "v.mp4")
    for suffix in ("latents.safetensors", "overlay.mp4", "failed.json"):
        users_file(tmp_path / f"v.{suffix}")
    theirs = {
        name: content for name, content in contents(tmp_path).items() if name.split(".")[1] in "latents overlay failed"
    }
    runner.generate(TALL, tmp_path / "v.mp4", overwrite=True)
    with pytest.raises(h3run.RunError, match="not finite"):
        runner.generate(TALL, tmp_path / "v.mp4", overwrite=True, cfg_scale=1e39)
    assert len(theirs) == 3 and contents(tmp_path).items() > theirs.items()


def test_a_photo_that_is_just_the_first_frame_serves_as_it_is_and_stays_the_users(runner, tmp_path):
    Image.open(CASES / "wide.png").convert("RGB").resize((64, 32)).save(photo := tmp_path / "v.first-frame.png")
    before = photo.read_bytes()
    runner.generate(QUICK, tmp_path / "v.mp4", first_frame=photo)
    with pytest.raises(h3run.InputError, match="not a file that h3run wrote"):
        runner.generate(TALL, tmp_path / "v.mp4", overwrite=True)
    assert photo.read_bytes() == before


def test_a_first_frame_that_another_timeline_starts_from_is_not_replaced(cli, runner, tmp_path):
    runner.generate(QUICK, tmp_path / "a.mp4")
    timelines = [
        write_json(tmp_path / "a.json", TALL),
        write_json(tmp_path / "b.json", small(first_frame="a.first-frame.png")),
    ]
    result = cli("generate", *timelines, *ON_TINY, "--overwrite")
    assert result.code == 2 and "a.first-frame.png is an input" in result.err


def test_a_copy_of_another_videos_first_frame_is_the_users(runner, tmp_path):
    shutil.copy(RunFiles(runner.generate(QUICK, tmp_path / "a.mp4").video).first_frame, tmp_path / "b.first-frame.png")
    with pytest.raises(h3run.InputError, match="in the way"):
        runner.generate(TALL, tmp_path / "b.mp4")


@pytest.mark.parametrize("earlier", ["renamed", "format 1", "only its first frame"])
def test_a_videos_own_files_are_replaced(cli, tmp_path, earlier):
    if earlier == "format 1":
        for path in (ROOT / "tests/fixtures/format-1").iterdir():
            shutil.copyfile(path, tmp_path / path.name.replace("chained", "v"))
    else:
        name = "old.mp4" if earlier == "renamed" else "v.mp4"
        cli("generate", write_json(tmp_path / "t.json", QUICK), *ON_TINY, "--out", name, "--save-latents", "--overlay")
        for path in tmp_path.glob("old.*"):
            path.rename(path.with_name(path.name.replace("old", "v")))
        if earlier == "only its first frame":
            for path in tmp_path.glob("v.[!f]*"):
                path.unlink()
    assert cli("generate", write_json(tmp_path / "t.json", TALL), *ON_TINY, "--out", "v.mp4", "--overwrite").code == 0
    assert (
        names_in(tmp_path) == ["t.json", "v.first-frame.png", "v.mp4", "v.run.json"]
        and cli("verify", "v.mp4").code == 0
    )


@pytest.mark.parametrize("name", ["v.mp4", "v.run.json"])
def test_a_file_that_appears_during_the_run_stays_and_so_do_the_passes(runner, tmp_path, monkeypatch, name):
    denoise = one_pass.denoise
    monkeypatch.setattr(one_pass, "denoise", lambda *given: (tmp_path / name).write_text("mine") and denoise(*given))
    with pytest.raises(h3run.H3RunError, match=name):
        runner.generate(QUICK, tmp_path / "v.mp4")
    assert (tmp_path / name).read_text() == "mine"
    (tmp_path / name).unlink()
    assert runner.generate(QUICK, tmp_path / "v.mp4").read_record().result.passes[0].reused
