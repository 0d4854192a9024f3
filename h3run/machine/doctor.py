"""Can this machine run the model? Each finding that is not ok says what to do."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Literal

import torch
from PIL import Image

from h3run.checks import Check
from h3run.errors import H3RunError, RunError
from h3run.files import scratch_folder
from h3run.loader.card import is_full_size
from h3run.loader.model_files import COMPACT, MINI
from h3run.loader.pin import load_pin
from h3run.loader.weights import locate
from h3run.machine.capacity import DEFAULT_CLIP, Capacity, capacity, choice, place_default_pass
from h3run.model.checks import check_attention, check_matmul
from h3run.model.compiling import COMPILED
from h3run.model.driver import check_driver
from h3run.model.hardware import choose_hardware
from h3run.model.kernels import OFF, Kernels
from h3run.model.memory.placement import GIB
from h3run.model.memory.ram import free_ram_bytes
from h3run.model.profiles import load_profile
from h3run.progress import Progress
from h3run.resources import cache_folder, free_disk_bytes
from h3run.routing.kernels import can_run_fa3, has_fa3
from h3run.routing.layout import Layout
from h3run.routing.patch import load_patch
from h3run.runner.failures import explain_failure
from h3run.runner.runner import Runner

Status = Literal["ok", "warn", "fail"]
Finding = tuple[Status, str]

_SMALL_LAYOUT = Layout(40, (6, 30), (8, 13, 18, 9, 8, 11, 15), slots=7, rows_high=5, rows_wide=9, audio_steps=37)
_HEAD_DIM = 128
_CACHE_BYTES = 2 * GIB


class Doctor:
    def __init__(
        self, model: str | None, checkpoint: str | None, device: str | None, profile: str, progress: Progress
    ) -> None:
        self._model, self._checkpoint, self._progress = model, checkpoint, progress
        self._profile = load_profile(profile)
        self._hardware = choose_hardware(device, None, self._profile)
        self._needs_gpu = is_full_size(model)

    def examine(self, rehash: bool = False) -> Iterator[Check]:
        checks: dict[str, Callable[[], Finding]] = {
            "driver": self._driver,
            "GPU": self._gpu,
            "RAM": lambda: ("ok", f"{free_ram_bytes() / GIB:.1f} GiB free"),
            "disk": self._disk,
            "compiler": self._compiler,
            "kernel": self._kernel,
            "weights": lambda: self._weights(rehash),
            "placement": self._placement,
            "tiny run": self._tiny_run,
        }
        if self._hardware.idle_cards:
            checks["several cards"] = self._several_cards
        if self._model in (None, COMPACT):
            checks |= {"pinned model": lambda: self._capacity(None), "compact model": lambda: self._capacity(COMPACT)}
            checks["choice"] = lambda: choice(*self._capacities.values())
        for name, check in checks.items():
            try:
                yield Check(name, *check())
            except H3RunError as error:
                yield Check(name, "fail", str(error))
            except Exception as error:
                advice = "Mend any failure above first, then check that torch matches the driver"
                yield Check(name, "fail", f"{explain_failure(error)}. {advice}")

    def _without_gpu(self, detail: str) -> Finding:
        return ("fail", detail) if self._needs_gpu else ("ok", "not needed for this model")

    def _driver(self) -> Finding:
        try:
            return "ok", f"{check_driver()}, for torch {torch.__version__} with CUDA {torch.version.cuda}"
        except RunError as error:
            return self._without_gpu(str(error))

    def _gpu(self) -> Finding:
        if not self._hardware.is_cuda:
            return self._without_gpu(f"no CUDA card is in use. H3-World needs one; `model` {MINI} does not")
        return "ok", f"{self._hardware.name}, {(self._hardware.free_memory().gpu or 0) / GIB:.1f} GiB free"

    def _disk(self) -> Finding:
        folder = cache_folder()
        if self._model in (None, COMPACT) and not (asked := self._capacities[self._model]).fits_the_disk:
            return "fail", f"{asked.disk}. Free some space, or set HF_HOME to a larger disk"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            problem = f"the cache {folder} cannot be written ({error.strerror})"
            return "warn", f"{problem}, so runs start slowly. Set H3RUN_CACHE"
        free = f"{(room := free_disk_bytes(folder)) / GIB:.1f} GiB free for the cache, {folder}"
        if room < _CACHE_BYTES:
            return "warn", f"{free}. Free {_CACHE_BYTES // GIB} GiB, or runs start slowly"
        return "ok", free

    def _compiler(self) -> Finding:
        compilers = [os.environ.get("CC", "gcc"), os.environ.get("CXX", "g++")]
        if missing := [name for name in compilers if not shutil.which(name)]:
            needed = self._needs_gpu or self._hardware.is_cuda
            advice = "GPU kernels are compiled on first use: install gcc, g++ and Python's headers"
            return ("fail", f"no {' or '.join(missing)}. {advice}") if needed else ("ok", "not needed on a CPU")
        return "ok", " and ".join(compilers)

    def _kernel(self) -> Finding:
        """The checks that every load makes, at H3-World's sizes on a GPU."""
        hardware, rules = self._hardware, load_patch().rules
        layout, heads, width = (DEFAULT_CLIP, 56, 5376) if hardware.is_cuda else (_SMALL_LAYOUT, 4, 128)
        kernels = Kernels(hardware, self._profile, rules, _HEAD_DIM)
        with hardware.running():
            check_matmul(kernels, hardware, width, width)
            check_attention(kernels, hardware, layout, rules, heads, _HEAD_DIM)
        if kernels.given_up:
            return "warn", ". ".join(kernels.given_up)
        checked = (kernels["attention"], kernels["8-bit attention"], kernels["merge"], kernels["8-bit product"])
        detail = f"{', '.join(name for name in checked if name != OFF)}: the same results as their plain forms"
        if can_run_fa3(hardware.device) and not has_fa3():
            return "warn", f"{detail}. This card can run FlashAttention-3: install the fa3 extra"
        return "ok", detail

    def _weights(self, rehash: bool) -> Finding:
        identity = locate(self._model, self._checkpoint).identify(self._progress, afresh=rehash)
        pin = load_pin()
        if load_patch().sha256 != pin.patch_sha256:
            return "fail", "the single_egress patch is not the pinned one. Reinstall h3run"
        hashed = f"{len(identity.files)} files, {'hashed afresh' if rehash else 'hashed'}"
        verdict = f"pinned to {pin.upstream_commit[:7]}" if identity.pinned else "not the pinned ones"
        return "ok", f"{hashed}: {verdict}"

    def _placement(self) -> Finding:
        if self._needs_gpu and not self._hardware.is_cuda:
            return "warn", "not worked out, with no GPU to place the model on"
        if self._model in (None, COMPACT):
            placement = self._capacities[self._model].placement
        else:
            runner = Runner(
                self._model, str(self._hardware.device), checkpoint=self._checkpoint, profile=self._profile.name
            )
            placement = place_default_pass(
                runner.model.footprints[runner.model.kernels.matmul], self._hardware.free_memory()
            )
        if isinstance(placement, str):
            return "fail", placement
        detail = f"{placement}, for 832×480 and 124 frames"
        if placement.from_files:
            return "warn", f"{detail}. With more free RAM, no step would wait for a disk"
        return "ok", detail

    @cached_property
    def _capacities(self) -> dict[str | None, Capacity]:
        memory = self._hardware.free_memory() if self._hardware.is_cuda else None
        return {model: capacity(model, self._hardware, self._profile, memory) for model in (None, COMPACT)}

    def _capacity(self, model: str | None) -> Finding:
        return "ok" if self._capacities[model].will_run else "warn", str(self._capacities[model])

    def _tiny_run(self) -> Finding:
        runner = Runner(MINI, str(self._hardware.device), profile=self._profile.name)
        with scratch_folder() as scratch:
            [seen] = runner.generate(_tiny_timeline(scratch), scratch, reuse=False).read_record().routing
        return "ok", (
            f"{MINI} made a video on {self._hardware.device}. The probe saw {seen.closed_routes} routes closed, "
            f"and shares within {seen.largest_share_error:.1%}"
        )

    def _several_cards(self) -> Finding:
        """A tiny run on all the cards, which first tries every link. A failure is a warning: one card still works."""
        cards = self._hardware.idle_cards + 1
        with scratch_folder() as scratch:
            flags = ["--model", MINI, "--device", self._hardware.device.type, "--gpus", cards, "--out", scratch]
            command = [sys.executable, "-m", "h3run", "generate", _tiny_timeline(scratch), *flags]
            settings = {"H3RUN_CACHE_GIB": "0", "H3RUN_CACHE": str(scratch / "cache"), "H3RUN_DISABLE": COMPILED}
            ended = subprocess.run(list(map(str, command)), env=os.environ | settings, capture_output=True, text=True)
        if ended.returncode:
            return "warn", f"`gpus` {cards} fails: {ended.stderr.strip().rpartition('error: ')[2]}"
        return "ok", f"{MINI} made a video with `gpus` {cards}, and every link delivered what was sent"


def _tiny_timeline(folder: Path) -> Path:
    Image.linear_gradient("L").save(folder / "first.png")
    fields = {"prompt": "A test.", "first_frame": "first.png", "preset": "forward", "num_frames": 22}
    (timeline := folder / "timeline.json").write_text(json.dumps(fields))
    return timeline
