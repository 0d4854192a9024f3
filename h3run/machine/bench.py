"""This machine's speed: the product's own pipeline beside upstream's method, on one model with random weights."""

import gc
import math
import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import cycle, islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from pydantic import BaseModel
from torch import Tensor

from h3run.errors import InputError
from h3run.loader.blueprint import Blueprint
from h3run.loader.folder import MINI, read_card
from h3run.loader.hardware import Hardware, choose_hardware, free_gpu_bytes
from h3run.loader.placement import GIB
from h3run.loader.profiles import DEFAULT_PROFILE, Profile, load_profile
from h3run.loader.shards import TensorSource
from h3run.loader.tensor_cache import TensorCache
from h3run.machine.baseline import Baseline
from h3run.machine.random_model import random_model
from h3run.progress import Progress
from h3run.routing.layout import Layout
from h3run.routing.patch import load_patch
from h3run.runner.engine import initial_noise
from h3run.runner.job import Job, prepare
from h3run.runner.pipeline import Pipeline
from h3run.runner.pixels import decode_audio, decode_video
from h3run.runner.sampling import guided
from h3run.runner.sequence import video_rows
from h3run.runner.stopwatch import Stopwatch
from h3run.schedule import grid
from h3run.schedule.keys import format_keys, keys_by_clause

BASELINE = "baseline"
_BASELINE_STEPS = 4
_BASELINE_WORKING_BYTES = 4 * GIB


@dataclass(frozen=True)
class Workload:
    """The default is the clip of upstream's README: 15,946 rows."""

    num_frames: int = grid.TRAINED_FRAMES
    prompt_tokens: int = 18
    varied_clauses: bool = False
    timeline_fields: Mapping[str, Any] = field(default_factory=dict)


class Measurement(BaseModel):
    step_seconds: float
    """The median evaluation, both guidance branches together."""
    first_step_seconds: float
    """The first evaluation of this method in this process, with any compiling."""
    tflops: float
    seconds: dict[str, float]
    """Each stage of one clip. For a profile it is a new timeline and prompt, on the loaded model."""
    peak_gpu_bytes: int | None
    kernel: str
    evaluations: int
    load_seconds: float | None = None
    placement: str | None = None
    velocity_error: float | None = None
    """Of the first step's video velocity, against the baseline's, or against exact's if that did not run."""
    latents_error: float | None = None
    """Of the final video latents, against exact's."""


class Benchmark(BaseModel):
    device: str
    precision: str
    torch: str
    full_size: bool
    rows: int
    steps: int
    step_seconds: dict[str, float | None]
    methods: dict[str, Measurement]
    skipped: dict[str, str]


def run_benchmark(
    methods: Sequence[str],
    workload: Workload,
    progress: Progress,
    device: str | None = None,
    precision: str | None = None,
    small: bool = False,
    resident_blocks: int | None = None,
    memory_cap_gib: float | None = None,
) -> Benchmark:
    """`methods` are profiles, and perhaps `baseline`. A CPU always runs the small model."""
    exact = load_profile(DEFAULT_PROFILE)
    profiles = [load_profile(name) for name in methods if name != BASELINE]
    hardware = choose_hardware(device, precision, exact)
    if memory_cap_gib is not None:
        if not hardware.is_cuda:
            raise InputError("--memory-cap limits a GPU's memory, and this runs on the CPU")
        total = torch.cuda.mem_get_info(hardware.device)[1]
        torch.cuda.set_per_process_memory_fraction(min(1.0, memory_cap_gib * GIB / total), hardware.device)

    full_size = hardware.is_cuda and not small
    with random_model(full_size) as (folder, sources):
        bench = _Bench(folder, sources, hardware, workload, full_size, resident_blocks, progress)
        measured, skipped = {}, {}
        if BASELINE in methods:
            if reason := bench.why_no_baseline():
                skipped[BASELINE] = reason
            else:
                measured[BASELINE] = bench.baseline()
        for profile in sorted(profiles, key=lambda profile: profile != exact):
            gc.collect()
            torch.cuda.empty_cache()
            try:
                choose_hardware(device, precision, profile)
            except InputError as refusal:
                skipped[profile.name] = str(refusal)
            else:
                measured[profile.name] = bench.profile(profile)
    return Benchmark(
        device=hardware.name,
        precision=hardware.precision,
        torch=torch.__version__,
        full_size=full_size,
        rows=bench.tokens[0].layout.rows,
        steps=bench.job.steps,
        step_seconds={name: measured[name].step_seconds if name in measured else None for name in methods},
        methods=measured,
        skipped=skipped,
    )


class _Bench:
    def __init__(
        self,
        folder: Path,
        sources: Mapping[str, TensorSource],
        hardware: Hardware,
        workload: Workload,
        full_size: bool,
        resident_blocks: int | None,
        progress: Progress,
    ) -> None:
        self._folder, self._sources, self._hardware = folder, sources, hardware
        self._resident_blocks, self._progress = resident_blocks, progress
        self._rules, self._config = load_patch().rules, Blueprint(folder).transformer.config

        def job(keys: Sequence[str], prompt_tokens: int, **fields: Any) -> Job:
            slots = list(islice(cycle(keys), grid.slot_count(workload.num_frames)))
            timeline = {"slots": slots, "prompt": " man" * prompt_tokens, "first_frame": folder / "first.png"}
            defaults = read_card(None if full_size else MINI).defaults
            return prepare(timeline, defaults, num_frames=workload.num_frames, **{**workload.timeline_fields, **fields})

        Image.fromarray(np.random.default_rng(0).integers(0, 256, (96, 128, 3), np.uint8)).save(folder / "first.png")
        varied = list(map(format_keys, keys_by_clause().values()))[::3]
        self.job = job(varied if workload.varied_clauses else ["W"], workload.prompt_tokens)
        self._warm_up = job(["W+J", "S"], workload.prompt_tokens + 3, steps=1)
        self._one_step = job(self.job.timeline.slots or [], workload.prompt_tokens, steps=1)  # type: ignore[arg-type]
        self.tokens = self._pipeline(load_profile(DEFAULT_PROFILE)).tokens(self.job, 0, self.job.first_frame)
        self._noise = initial_noise(self.job.timeline.seed, self.tokens[0].layout, self._config, hardware.device)
        self._reference: dict[str, Tensor] = {}

    def why_no_baseline(self) -> str | None:
        if not self._hardware.is_cuda:
            return None
        values = sum(map(math.prod, self._sources["transformer"].shapes.values()))
        needed, free = (
            values * self._hardware.dtype.itemsize + _BASELINE_WORKING_BYTES,
            free_gpu_bytes(self._hardware.device),
        )
        return (
            f"it needs {needed / GIB:.0f} GiB of GPU memory, and {free / GIB:.0f} GiB is free"
            if needed > free
            else None
        )

    def baseline(self) -> Measurement:
        hardware, watch, steps = self._hardware, Stopwatch(self._hardware), []
        with hardware.running():
            baseline = Baseline(
                self._folder, self._sources, hardware, self._rules, self.tokens, self.job.first_frame, hardware.is_cuda
            )
            for step in range(_BASELINE_STEPS):
                self._progress(BASELINE, step, _BASELINE_STEPS)
                with watch.stage("step"):
                    velocity, *negative = baseline.first_step(self._noise)
                steps.append(watch.seconds.pop("step"))
            self._progress(BASELINE, _BASELINE_STEPS, _BASELINE_STEPS)
            self._reference["velocity"] = (
                guided(velocity, negative[0], self.job.timeline.cfg_scale) if negative else velocity
            )
            decode = baseline.decoder()
            for _ in range(2):
                watch.seconds.clear()
                with watch.stage("decode"):
                    decode(self._noise.video)
        return self._measurement(steps[1:], steps[0], watch, "flex" if hardware.is_cuda else "masked")

    def profile(self, profile: Profile) -> Measurement:
        pipeline, image = self._pipeline(profile), self.job.first_frame
        pipeline.tokens(self.job, 0, image)
        first, watch, ticks = Stopwatch(self._hardware), Stopwatch(self._hardware), []

        def tick(stage: str, done: int, total: int) -> None:
            if stage == "denoise":
                ticks.append(time.perf_counter())
            self._progress(f"{profile.name}: {stage}", done, total)

        for job, stopwatch in ((self._warm_up, first), (self.job, watch)):
            ticks.clear()
            denoised = pipeline.denoise(job, 0, image, stopwatch, tick)
            models = pipeline.engine(tick).models
            with self._hardware.running():
                with stopwatch.stage("decode"):
                    for _ in decode_video(models.vae, denoised.latents.video):
                        pass
                with stopwatch.stage("decode_audio"):
                    decode_audio(models.audio_vae, denoised.latents.audio)
        steps = [after - before for before, after in pairwise(ticks)]
        measured = self._measurement(steps, first.seconds["denoise"], watch, " + ".join(denoised.routing[0].kernels))
        measured.load_seconds, measured.placement = first.seconds["load"], str(models.placement)

        # One step from σ = 1 to 0 adds exactly the velocity.
        stepped = pipeline.denoise(self._one_step, 0, image, first, tick).latents.video
        measured.velocity_error = self._error("velocity", video_rows(stepped - self._noise.video), profile)
        measured.latents_error = self._error("latents", denoised.latents.video, profile)
        return measured

    def _pipeline(self, profile: Profile) -> Pipeline:
        cache = TensorCache(self._folder / "cache", profile.name)
        return Pipeline(self._folder, self._sources, self._rules, self._hardware, profile, cache, self._resident_blocks)

    def _error(self, name: str, values: Tensor, profile: Profile) -> float | None:
        if name in self._reference:
            return float((values - self._reference[name]).norm() / self._reference[name].norm())
        if profile.name == DEFAULT_PROFILE:
            self._reference[name] = values
        return None

    def _measurement(self, steps: Sequence[float], first_step: float, watch: Stopwatch, kernel: str) -> Measurement:
        step = statistics.median(steps)
        return Measurement(
            step_seconds=step,
            first_step_seconds=first_step,
            tflops=sum(step_flop(self._config, branch.layout) for branch in self.tokens) / step / 1e12,
            seconds=watch.seconds,
            peak_gpu_bytes=watch.peak_gpu_bytes,
            kernel=kernel,
            evaluations=len(steps),
        )


def step_flop(config: Any, layout: Layout) -> int:
    """The blocks' products and their dense attention."""
    inner = config.num_attention_heads * config.attention_head_dim
    matrices = config.hidden_size * (4 * inner + 3 * config.ffn_dim)
    return config.num_layers * (2 * layout.rows * matrices + 4 * layout.dense_rows**2 * inner)
