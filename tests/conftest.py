import os
import tempfile
from pathlib import Path

# Before huggingface_hub reads them: no test may use the real cache, a real token or the network.
_home = tempfile.TemporaryDirectory(prefix="h3run-tests-")
for _name in ("HF_TOKEN", "HF_HUB_CACHE", "HF_TOKEN_PATH", "TORCHINDUCTOR_CACHE_DIR"):
    os.environ.pop(_name, None)
for _name in [name for name in os.environ if name.startswith("H3RUN_")]:
    del os.environ[_name]
os.environ |= {"HF_HOME": _home.name, "HF_HUB_OFFLINE": "1", "OMP_WAIT_POLICY": "PASSIVE"}
# A file where the cache of passes would be, so that a test makes its own passes unless it asks for `caching`.
Path(_home.name, "h3run").mkdir()
Path(_home.name, "h3run", f"passes-{os.getuid()}").touch()

import gc  # noqa: E402
import shutil  # noqa: E402
import signal  # noqa: E402
import sys  # noqa: E402
from copy import deepcopy  # noqa: E402

import hypothesis  # noqa: E402
import pytest  # noqa: E402

# The fixtures import h3run and torch themselves, so that xdist's controller, which runs no test, never does.
hypothesis.settings.register_profile("quick", derandomize=True, deadline=None, database=None, max_examples=150)
hypothesis.settings.load_profile("quick")
_MEASURED = {}


def pytest_collectstart():
    gc.disable()  # importing torch and diffusers sets off collections that free nothing


def pytest_collection_finish():
    gc.freeze()  # each full collection would walk all that was imported, for 0.3 s
    gc.enable()


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton's bindings report leaks at exit


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA card")


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    """The command, run in this process from an empty folder."""
    from support import Outcome

    from h3run.cli import main

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["h3run", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        return Outcome(ended.value.code or 0, *capsys.readouterr())

    return run


@pytest.fixture(scope="session", autouse=True)
def quick_sound():
    """The tiny model's audio decoder takes nine tenths of a pass. Tests of its result ask for `real_sound`."""
    from h3run.model.vaes import Vaes

    real = Vaes.decode_audio
    Vaes.decode_audio = lambda self, latents: (latents[:, 0].tanh() / 4).repeat_interleave(800, 1).cpu().numpy()
    return real


@pytest.fixture(scope="session", autouse=True)
def forked(quick_sound):
    """`forked(code, *arguments)` runs Python in another process, forked from this one as it was before any test."""
    from forks import fork_server

    with fork_server() as run:
        yield run


@pytest.fixture
def real_sound(quick_sound, monkeypatch):
    monkeypatch.setattr("h3run.model.vaes.Vaes.decode_audio", quick_sound)


@pytest.fixture(autouse=True)
def _real_sound_on_a_gpu(request):
    if request.node.get_closest_marker("gpu"):
        request.getfixturevalue("real_sound")


@pytest.fixture
def measuring_once(monkeypatch):
    """Following the camera is most of an experiment's time, and many make the same pictures. Each is still judged."""
    from h3run.media.video import streams_of
    from h3run.verdicts.measure import measure

    def remembering(video, frames, changes, progress):
        key = streams_of(video).pictures_sha256, frames, (changes := tuple(changes))
        if key not in _MEASURED:
            _MEASURED[key] = measure(video, frames, changes, progress)
        return deepcopy(_MEASURED[key])

    monkeypatch.setattr("h3run.verdicts.evaluate.measure", remembering)


@pytest.fixture
def no_measuring(monkeypatch):
    """For an experiment whose verdicts the test does not look at: no motion is found in any video."""
    monkeypatch.setattr("h3run.verdicts.measure.follow", lambda _: ())
    monkeypatch.setattr("h3run.verdicts.measure.flow_between", lambda _: 0)


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    if not shutil.which("chromium"):
        pytest.skip("needs Chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def caching(monkeypatch, tmp_path):
    monkeypatch.setenv("H3RUN_CACHE", str(tmp_path / ".cache"))
    return tmp_path / ".cache"


@pytest.fixture(scope="session")
def runner():
    from support import TINY

    import h3run

    return h3run.Runner(TINY, "cpu")


@pytest.fixture
def own_model(tmp_path):
    """A copy of the tiny model that a test may damage."""
    from support import TINY

    return shutil.copytree(TINY, tmp_path / "model")
