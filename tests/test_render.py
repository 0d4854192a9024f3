"""Videos in memory."""

import numpy as np
import pytest
from PIL import Image
from support import CASES, names_in, segments, small

import h3run


def test_a_render_writes_nothing_and_saves_what_generate_writes(runner, tmp_path, monkeypatch, caching):
    monkeypatch.chdir(tmp_path)
    timeline = small(**segments((0, 5, "W"), (5, 6, "J+F")), steps=1)
    video = runner.render(timeline)
    assert names_in(tmp_path) == [caching.name]
    assert (video.frames.shape, video.frames.dtype, video.sound.shape) == ((144, 32, 64, 3), np.uint8, (2, 192000))
    assert video.actions.shape == (144, 9) and video.actions[:120].nonzero()[1].tolist() == [0] * 120
    assert video.actions[120:].nonzero()[1].tolist() == [5, 8] * 24
    assert video._repr_html_().startswith("<video")

    saved = video.save("saved.mp4")
    assert saved.video.read_bytes() == runner.generate(timeline, "made.mp4").video.read_bytes()
    assert all(check.status != "fails" for check in h3run.verify(saved.video))
    from_the_cache = list(runner.render_passes(timeline))
    assert [len(footage.frames) for footage in from_the_cache] == [124, 20]
    assert (np.concatenate([footage.frames for footage in from_the_cache]) == video.frames).all()
    assert (np.hstack([footage.sound for footage in from_the_cache]) == video.sound).all()


def test_an_image_in_memory_gives_what_its_file_gives(runner):
    image, expected = Image.open(CASES / "wide.png"), runner.render(small()).frames
    for picture in (image, np.asarray(image)):
        assert (runner.render(small(), first_frame=picture).frames == expected).all()
    with pytest.raises(h3run.InputError, match="must be uint8"):
        runner.render(small(first_frame=np.zeros((3, 32, 64), np.float32)))
