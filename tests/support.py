"""Paths and helpers that many tests use."""

import json
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from safetensors.torch import load_file

from h3run.loader.folder import WEIGHTED
from h3run.outputs.destination import Saving
from h3run.runner.one_pass import make_pass
from h3run.runner.request import request_of
from h3run.runner.shot import new_shot
from h3run.runner.take import take
from h3run.schedule.timeline import Defaults

ROOT = Path(__file__).parent.parent
EXAMPLES = ROOT / "examples"
TINY = ROOT / "tests/fixtures/tiny-h3"
CASES = ROOT / "tests/fixtures/cases"
CASE_NAMES = [
    "forward",
    "pan-reversal",
    "guided",
    "tiled",
    "free-text",
    "base-model",
    "last-frame",
    "last-frame-guided",
]
ON_TINY = ("--model", TINY, "--device", "cpu")
ON_MINI = ("--model", "mini", "--device", "cpu")
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
TORCHRUN += ["--local-addr", "127.0.0.1"]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
HAS_NO_FP8 = torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 9)
FP8_DEVICES = ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.skipif(HAS_NO_FP8, reason="needs FP8")])]

# MiniMax's configs, tensor indexes and tokenizer, which the project may not carry.
REAL = ROOT.parent / "shared/minimax-h3"
# The tiny model in other layouts, as their owners' code made or ran it.
OWNERS = ROOT.parent / "shared/layouts"
needs_owners_files = pytest.mark.skipif(not OWNERS.is_dir(), reason="needs the layouts that their owners' code made")
needs_real_configs = pytest.mark.skipif(not REAL.is_dir(), reason="needs MiniMax-H3's configs")


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)


def command(*arguments):
    return [sys.executable, "-m", "h3run", *map(str, arguments)]


def run_process(line, **options):
    done = subprocess.run(list(map(str, line)), capture_output=True, text=True, timeout=600, **options)
    return Outcome(done.returncode, done.stdout, done.stderr)


def small(**fields):
    """A timeline that the tiny model makes in a blink: 22 frames, unless it has actions of its own."""
    actions = {} if fields.keys() & {"preset", "segments", "frames", "slots", "clauses"} else {"slots": ["W"] * 7}
    image = str(CASES / "wide.png")
    return {"prompt": "A man.", "first_frame": image, "width": 64, "height": 32, "steps": 2, **actions, **fields}


def segments(*spans, unit="seconds", **fields):
    return {"unit": unit, "segments": [{"start": a, "end": b, "keys": keys} for a, b, keys in spans], **fields}


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value), encoding="utf-8")
    return path


def relative_error(ours, theirs):
    ours, theirs = (torch.as_tensor(values).double().cpu() for values in (ours, theirs))
    assert ours.shape == theirs.shape
    return float((ours - theirs).norm() / theirs.norm())


def latents_hashes(run):
    return [made.latents_sha256 for made in run.read_record().result.passes]


def tiny_parts():
    """The tiny model's tensors, by part."""
    return {
        part: {name: values for path in (TINY / part).glob("*.safetensors") for name, values in load_file(path).items()}
        for part in WEIGHTED
    }


def request_for(runner, timeline):
    return request_of(runner.model, new_shot(timeline, runner.card.defaults))


def check_without_running(runner, timeline, path):
    runner.destination(new_shot(timeline, runner.card.defaults), path, Saving())


def last_kept_frame(video, seconds):
    return take(video, seconds, {"preset": "still"}, Defaults(), False).timeline.first_frame


def one_pass(runner, timeline, **options):
    """A timeline's first pass. No file is written, so a test that uses this needs no av."""
    return make_pass(runner.model, request_for(runner, timeline), **options)


def what_was_made(finished):
    """Of a pass, without where its weights lay and how long it took."""
    return finished.made.model_dump(include={"seed", "prompt", "latents_sha256", "evaluations", "kernels"})


def fail_on_call(monkeypatch, owner, name, call, error):
    original, calls = getattr(owner, name), []

    def failing(*arguments, **options):
        calls.append(1)
        if len(calls) == call:
            raise error
        return original(*arguments, **options)

    monkeypatch.setattr(owner, name, failing)


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())
