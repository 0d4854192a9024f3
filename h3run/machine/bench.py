"""This machine's speed: h3run's own pass beside upstream's method, on one model with random weights."""

import math
import statistics
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import cycle, islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from h3run.caches import TENSORS
from h3run.errors import InputError
from h3run.files import scratch_folder
from h3run.loader.card import read_card
from h3run.loader.folder import Configs
from h3run.loader.lora_choices import TURBO
from h3run.loader.model_files import MINI
from h3run.machine.baseline import Baseline
from h3run.machine.measurements import Benchmark, Measurement, Share
from h3run.machine.random_model import random_configs, random_weights
from h3run.model.hardware import Hardware, choose_hardware
from h3run.model.memory.placement import GIB
from h3run.model.model import Description, Model
from h3run.model.profiles import DEFAULT_PROFILE, Profile, load_profile
from h3run.model.sequence import video_rows
from h3run.model.tensor_cache import TensorCache
from h3run.model.vaes import encode_image
from h3run.parallel.group import ALONE, FakeGroup
from h3run.progress import Progress, Stage, silent
from h3run.routing.layout import Layout
from h3run.routing.patch import load_patch
from h3run.runner.distributed import distributed
from h3run.runner.failures import explain_failure
from h3run.runner.noise import initial_noise
from h3run.runner.one_pass import Pass, branch_of, make_pass
from h3run.runner.request import PassRequest, request_of
from h3run.runner.sampling import guided, velocity_of
from h3run.runner.shot import new_shot
from h3run.runner.stopwatch import Stopwatch
from h3run.schedule import grid
from h3run.schedule.keys import format_keys, keys_by_clause

BASELINE = "baseline"
_BASELINE_STEPS = _SHARE_STEPS = 4
_BASELINE_WORKING_BYTES = 4 * GIB


@dataclass(frozen=True)
class Workload:
    """What is timed. The default is the video of upstream's README: 15,946 rows."""

    num_frames: int = grid.TRAINED_FRAMES
    prompt_tokens: int = 18
    varied_clauses: bool = False
    compact: bool = False
    turbo: bool = False
    timeline_fields: Mapping[str, Any] = field(default_factory=dict)
    shares_of: Sequence[int] = ()  # numbers of processes, for each of which one's share is timed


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
    """`methods` are profiles, and perhaps `baseline`. One that fails does not stop the rest. A CPU runs small."""
    exact = load_profile(DEFAULT_PROFILE)
    profiles = {name: load_profile(name) for name in methods if name != BASELINE}
    hardware = choose_hardware(device, precision, exact)
    if memory_cap_gib is not None:
        if not hardware.is_cuda:
            raise InputError("`memory_cap` limits a GPU's memory, and this runs on the CPU")
        total = torch.cuda.mem_get_info(hardware.device)[1]
        torch.cuda.set_per_process_memory_fraction(min(1.0, memory_cap_gib * GIB / total), hardware.device)

    full_size = hardware.is_cuda and not small
    with scratch_folder() as folder:
        is_about_splitting = not small and (hardware.group.size > 1 or bool(workload.shares_of))
        configs = random_configs(full_size, is_about_splitting)
        bench = _Bench(folder, hardware, configs, workload, full_size, resident_blocks, progress)
        measured, alone, skipped, failed = {}, {}, {}, {}
        # The baseline and exact go first, since the other profiles' errors are measured against them.
        for name in sorted(methods, key=lambda name: (name != BASELINE, name != DEFAULT_PROFILE)):
            hardware.release_memory()
            try:
                if name == BASELINE:
                    measured[name] = bench.baseline()
                else:
                    choose_hardware(device, precision, profiles[name])
                    if hardware.group.size > 1:
                        alone[name] = bench.profile(profiles[name], replace(hardware, group=ALONE))
                    measured[name] = bench.profile(profiles[name], hardware)
            except InputError as refusal:
                skipped[name] = str(refusal)
            except Exception as error:
                failed[name] = explain_failure(error)
    return Benchmark(
        device=hardware.name,
        precision=hardware.precision,
        torch=torch.__version__,
        full_size=full_size,
        rows=bench.tokens[0].layout.rows,
        steps=bench.request.sigmas.steps,
        step_seconds={name: measured[name].step_seconds if name in measured else None for name in methods},
        processes=hardware.group.size,
        methods=measured,
        alone=alone,
        skipped=skipped,
        failed=failed,
    )


class _Bench:
    def __init__(
        self,
        folder: Path,
        hardware: Hardware,
        configs: Configs,
        workload: Workload,
        full_size: bool,
        resident_blocks: int | None,
        progress: Progress,
    ) -> None:
        self._hardware, self._progress, self._is_compact = hardware, progress, workload.compact
        exact, self._shares_of = load_profile(DEFAULT_PROFILE), workload.shares_of
        weights = random_weights(configs, workload.compact, workload.turbo)
        cache = TensorCache(replace(TENSORS, root=folder), None)
        self._description = Description(configs, *weights, load_patch().rules, hardware, exact, cache, resident_blocks)
        model = Model(self._description)

        def request(keys: Sequence[str], prompt_tokens: int, **fields: Any) -> PassRequest:
            slots = list(islice(cycle(keys), grid.slot_count(workload.num_frames)))
            timeline = {"slots": slots, "prompt": " man" * prompt_tokens, "first_frame": folder / "first.png"}
            defaults = read_card(None if full_size else MINI, [TURBO] if workload.turbo else []).defaults
            fields = {"num_frames": workload.num_frames, **workload.timeline_fields, **fields}
            return request_of(model, new_shot(timeline, defaults, **fields))

        Image.fromarray(np.random.default_rng(0).integers(0, 256, (96, 128, 3), np.uint8)).save(folder / "first.png")
        keys = list(map(format_keys, keys_by_clause().values()))[::3] if workload.varied_clauses else ["W"]
        self.request = request(keys, workload.prompt_tokens)
        self._warm_up = request(["W+J", "S"], workload.prompt_tokens + 3, steps=1)
        self._one_step = request(keys, workload.prompt_tokens, steps=1)
        self.tokens, self._config = self.request.branches, model.config
        self._noise = initial_noise(self.request.seed, self.tokens[0].layout, self._config, hardware.device)
        self._reference: dict[str, Tensor] = {}

    def baseline(self) -> Measurement:
        hardware, steps = replace(self._hardware, group=ALONE), []  # upstream runs on one card
        if self._is_compact:
            raise InputError("upstream's method does not run the compact model")
        values = sum(map(math.prod, self._description.sources["transformer"].shapes.values()))
        needed, free = values * hardware.dtype.itemsize + _BASELINE_WORKING_BYTES, hardware.free_memory().gpu
        if free is not None and needed > free:
            raise InputError(f"it needs {needed / GIB:.0f} GiB of GPU memory, and {free / GIB:.0f} GiB is free")
        watch = Stopwatch(hardware)
        with hardware.running():
            baseline = Baseline(replace(self._description, hardware=hardware), self.tokens, hardware.is_cuda)
            for step in range(_BASELINE_STEPS):
                self._progress(BASELINE, step, _BASELINE_STEPS)
                with watch.stage("step"):
                    velocity, *negative = baseline.first_step(self._noise)
                steps.append(watch.seconds.pop("step"))
            self._progress(BASELINE, _BASELINE_STEPS, _BASELINE_STEPS)
            if negative:
                velocity = guided(velocity, negative[0], self.request.guidance)
            self._reference["velocity"] = velocity.cpu()
            decode = baseline.decoder()
            for _ in range(2):
                watch.seconds.clear()
                with watch.stage("decode"):
                    decode(self._noise.video)
        kernel = "flex" if hardware.is_cuda else "masked"
        return self._measurement(steps[1:], steps[0], watch.seconds, watch.peak_gpu_bytes, kernel)

    def profile(self, profile: Profile, hardware: Hardware) -> Measurement:
        model = Model(replace(self._description, profile=profile, hardware=hardware))
        try:
            return self._timed(model, profile)
        finally:
            distributed(Model.unload, model)

    def _timed(self, model: Model, profile: Profile) -> Measurement:
        ticks: dict[str, list[float]] = defaultdict(list)
        sent = []

        def tick(stage: str, done: int, total: int) -> None:
            ticks[stage].append(time.perf_counter())
            if stage == Stage.DENOISE:
                sent.append(model.hardware.group.exchanged_bytes)
            self._progress(f"{profile.name}: {stage}", done, total)

        def make(request: PassRequest) -> Pass:
            return distributed(make_pass, model, request=request, progress=tick)

        first = make(self._warm_up).made
        checking = ticks[Stage.CHECK_KERNELS][-1] - ticks[Stage.CHECK_KERNELS][0]
        ticks.clear()
        timed = make(self.request)
        made, steps = timed.made, [after - before for before, after in pairwise(ticks[Stage.DENOISE])]
        peak = max(first.peak_gpu_bytes or 0, made.peak_gpu_bytes or 0) or None
        kernel = " + ".join(made.probed[0].kernels)
        measured = self._measurement(steps, checking + first.seconds["denoise"], made.seconds, peak, kernel)
        measured.load_seconds = first.seconds["load"] - checking
        measured.placement, measured.kernels = made.placement, made.kernels
        measured.needed_gpu_bytes = peak and peak - model.text_encoder.device_bytes
        measured.exchanged_bytes = sent[-1] - sent[-2]
        if model.hardware.group.size == 1:
            measured.shares = [self._share(model, processes) for processes in self._shares_of]

        # One step from σ = 1 to 0 adds exactly the velocity.
        stepped = torch.from_numpy(make(self._one_step).video_latents)
        measured.velocity_error = self._error("velocity", video_rows(stepped - self._noise.video.cpu()), profile)
        measured.latents_error = self._error("latents", torch.from_numpy(timed.video_latents), profile)
        return measured

    def _share(self, model: Model, processes: int) -> Share:
        """Time the first process's share of a step. No other's is larger."""
        group, request, watch, steps = FakeGroup(0, processes), self.request, Stopwatch(model.hardware), []
        with model.hardware.running():
            texts = model.embedder.embed(self.tokens, (), silent)
            first_frame = encode_image(model.vaes.video, request.image)
            branches = [
                branch_of(model, it.layout, own, first_frame, group) for it, own in zip(self.tokens, texts, strict=True)
            ]
            velocity = velocity_of(model, branches, request.sigmas, request.guidance, silent)
            for step in range(_SHARE_STEPS):
                self._progress(f"a share of {processes}", step, _SHARE_STEPS)
                with watch.stage("step"):
                    velocity(self._noise, 0)
                steps.append(watch.seconds.pop("step"))
        self._progress(f"a share of {processes}", _SHARE_STEPS, _SHARE_STEPS)
        seconds = statistics.median(steps[1:])  # the first step may compile
        return Share(processes=processes, step_seconds=seconds, exchanged_bytes=group.exchanged_bytes // _SHARE_STEPS)

    def _error(self, name: str, values: Tensor, profile: Profile) -> float | None:
        if name in self._reference:
            return float((values - self._reference[name]).norm() / self._reference[name].norm())
        if profile.name == DEFAULT_PROFILE:
            self._reference[name] = values
        return None

    def _measurement(
        self, steps: Sequence[float], first_step: float, seconds: dict[str, float], peak: int | None, kernel: str
    ) -> Measurement:
        step = statistics.median(steps)
        return Measurement(
            step_seconds=step,
            first_step_seconds=first_step,
            tflops=sum(step_flop(self._config, branch.layout) for branch in self.tokens) / step / 1e12,
            seconds=seconds,
            peak_gpu_bytes=peak,
            needed_gpu_bytes=peak,
            kernel=kernel,
            evaluations=len(steps),
        )


def step_flop(config: Any, layout: Layout) -> int:
    """The blocks' matmuls and their dense attention."""
    inner = config.num_attention_heads * config.attention_head_dim
    matrices = config.hidden_size * (4 * inner + 3 * config.ffn_dim)
    return config.num_layers * (2 * layout.rows * matrices + 4 * layout.dense_rows**2 * inner)
