"""Can this machine run the model? Each finding that is not ok says what to do."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
from PIL import Image

from h3run.errors import H3RunError
from h3run.loader.blueprint import Blueprint
from h3run.loader.folder import MINI, is_full_size, own_folder
from h3run.loader.hardware import choose_hardware, free_gpu_bytes, free_ram_bytes
from h3run.loader.pin import load_pin
from h3run.loader.placement import GIB, choose_placement
from h3run.loader.profiles import load_profile
from h3run.loader.weights import locate
from h3run.machine.random_model import random_model
from h3run.progress import Progress
from h3run.resources import cache_folder, free_disk_bytes
from h3run.routing.attention import Routes
from h3run.routing.kernels import MASKED, choose_kernel
from h3run.routing.layout import Layout
from h3run.routing.patch import load_patch
from h3run.runner.runner import Runner, explain_failure

Status = Literal["ok", "warn", "fail"]
Finding = tuple[Status, str]

_LEAST_DRIVER = {"12": 525, "13": 580}  # by the CUDA release that torch was built for
_DEFAULT_CLIP_ROWS = 16_400  # 832×480, 124 frames, the longest clauses
_CACHE_BYTES = 2 * GIB
_KERNEL_TOLERANCE, _FP8_KERNEL_TOLERANCE = 0.01, 0.1


@dataclass(frozen=True)
class Check:
    name: str
    status: Status
    detail: str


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
        if not shutil.which("nvidia-smi"):
            return self._without_gpu("no NVIDIA driver found. Install one; in Docker, run with --gpus all")
        query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
        answer = subprocess.run(query, capture_output=True, text=True, timeout=60)
        if answer.returncode or not answer.stdout.strip():
            return self._without_gpu(f"nvidia-smi fails: {answer.stdout.strip()}. Reinstall the driver, or reboot")
        version, cuda = answer.stdout.split()[0], torch.version.cuda
        if cuda is None:
            return self._without_gpu(f"{version}, but torch {torch.__version__} has no CUDA. Install a CUDA build")
        if int(version.split(".")[0]) < (least := _LEAST_DRIVER.get(cuda.split(".")[0], 0)):
            return self._without_gpu(f"{version} is too old for torch's CUDA {cuda}. Install driver {least} or newer")
        return "ok", f"{version}, for torch {torch.__version__} with CUDA {cuda}"

    def _gpu(self) -> Finding:
        if not self._hardware.is_cuda:
            return self._without_gpu(f"no CUDA card is in use. H3-World needs one; `--model {MINI}` does not")
        return "ok", f"{self._hardware.name}, {free_gpu_bytes(self._hardware.device) / GIB:.1f} GiB free"

    def _disk(self) -> Finding:
        folder = cache_folder()
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            return "fail", f"the cache {folder} cannot be written ({error.strerror}). Set H3RUN_CACHE to one that can"
        free = f"{(room := free_disk_bytes(folder)) / GIB:.1f} GiB free for the cache, {folder}"
        return (
            ("ok", free)
            if room >= _CACHE_BYTES
            else ("warn", f"{free}. Free {_CACHE_BYTES // GIB} GiB, or runs start slowly")
        )

    def _compiler(self) -> Finding:
        compilers = [os.environ.get("CC", "gcc"), os.environ.get("CXX", "g++")]
        if missing := [name for name in compilers if not shutil.which(name)]:
            needed = self._needs_gpu or self._hardware.is_cuda
            advice = "GPU kernels are compiled on first use: install gcc, g++ and Python's headers"
            return ("fail", f"no {' or '.join(missing)}. {advice}") if needed else ("ok", "not needed on a CPU")
        return "ok", " and ".join(compilers)

    def _kernel(self) -> Finding:
        """The kernel for H3-World's heads against plain masked attention, on random inputs."""
        device, dtype = self._hardware.device, self._hardware.dtype
        kernel = choose_kernel(device, dtype, 128, self._profile.fp8)
        layout = Layout(40, (6, 30), (8, 13, 18, 9, 8, 11, 15), slots=7, rows_high=5, rows_wide=9, audio_steps=37)
        routes = Routes(layout, load_patch().rules.reads, device)
        with self._hardware.running():
            drawn = torch.randn(3, layout.rows, 4, 128, generator=torch.Generator().manual_seed(0))
            q, k, v = drawn.to(device, dtype)
            plain = routes.attend(q.float(), k.float(), v.float(), MASKED)
            error = float((routes.attend(q, k, v, kernel) - plain).norm() / plain.norm())
        detail = f"{kernel}, {error:.1e} from plain masked attention"
        if not error <= (_FP8_KERNEL_TOLERANCE if kernel.endswith("fp8") else _KERNEL_TOLERANCE):
            return "fail", f"{detail}, which is wrong. Reinstall torch, and fa3-fwd if you have it"
        if kernel == "cudnn" and torch.cuda.get_device_capability(device)[0] == 9:
            return "warn", f"{detail}. This card can run FlashAttention-3: install the fa3 extra"
        return "ok", detail

    def _weights(self, rehash: bool) -> Finding:
        identity = locate(self._model, self._checkpoint).identify(self._progress, afresh=rehash)
        pin = load_pin()
        if load_patch().sha256 != pin.patch_sha256:
            return "fail", "the single_egress patch is not the pinned one. Reinstall h3run"
        hashed = f"{len(identity.files)} files, {'hashed afresh' if rehash else 'hashed'}"
        return "ok", f"{hashed}: " + (
            f"pinned to {pin.upstream_commit[:7]}" if identity.pinned else "not the pinned ones"
        )

    def _placement(self) -> Finding:
        if self._needs_gpu and not self._hardware.is_cuda:
            return "warn", "not worked out, with no GPU to place the model on"
        if self._model is None:
            with random_model(full_size=True) as (folder, sources):
                blueprint = Blueprint(folder)
                lora = blueprint.check(sources)
        else:
            blueprint, lora = Blueprint(own_folder(self._model)), None
        free_gpu = free_gpu_bytes(self._hardware.device) if self._hardware.is_cuda else None
        footprint = blueprint.footprint(self._hardware, self._profile, lora)
        placement = choose_placement(footprint, _DEFAULT_CLIP_ROWS, free_gpu, free_ram_bytes())
        return "ok", f"{placement}, for 832×480 and 124 frames"

    def _tiny_run(self) -> Finding:
        runner = Runner(MINI, str(self._hardware.device), profile=self._profile.name)
        with tempfile.TemporaryDirectory(prefix="h3run-") as scratch:
            Image.linear_gradient("L").save(image := Path(scratch) / "first.png")
            timeline = {"prompt": "A test.", "first_frame": image, "preset": "forward", "num_frames": 22}
            [seen] = runner.generate(timeline, scratch).read_record().routing
        return "ok", (
            f"{MINI} made a video on {self._hardware.device}. The probe saw forbidden reads of "
            f"{seen.largest_forbidden_read:g}, and shares within {seen.largest_share_error:.1%}"
        )
