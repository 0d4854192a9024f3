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

import shutil  # noqa: E402
import signal  # noqa: E402
import sys  # noqa: E402

import hypothesis  # noqa: E402
import pytest  # noqa: E402
from support import TINY, Outcome  # noqa: E402

import h3run  # noqa: E402
from h3run.cli import main  # noqa: E402
from h3run.model.vaes import Vaes  # noqa: E402

hypothesis.settings.register_profile("quick", derandomize=True, deadline=None, database=None, max_examples=150)
hypothesis.settings.load_profile("quick")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA card")


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    """The command, run in this process from an empty folder."""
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
    real = Vaes.decode_audio
    Vaes.decode_audio = lambda self, latents: (latents[:, 0].tanh() / 4).repeat_interleave(800, 1).cpu().numpy()
    return real


@pytest.fixture
def real_sound(quick_sound, monkeypatch):
    monkeypatch.setattr(Vaes, "decode_audio", quick_sound)


@pytest.fixture(autouse=True)
def _real_sound_on_a_gpu(request):
    if request.node.get_closest_marker("gpu"):
        request.getfixturevalue("real_sound")


@pytest.fixture
def caching(monkeypatch, tmp_path):
    monkeypatch.setenv("H3RUN_CACHE", str(tmp_path / ".cache"))
    return tmp_path / ".cache"


@pytest.fixture(scope="session")
def runner():
    return h3run.Runner(TINY, "cpu")


@pytest.fixture
def own_model(tmp_path):
    """A copy of the tiny model that a test may damage."""
    return shutil.copytree(TINY, tmp_path / "model")
