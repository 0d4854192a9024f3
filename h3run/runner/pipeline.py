"""A choice of weights, patch, device and profile, which loads when first used and then makes any number of passes."""

import gc
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from itertools import chain, groupby, islice
from pathlib import Path

import torch
from PIL import Image

from h3run.errors import InputError, RunError
from h3run.loader.blueprint import Blueprint
from h3run.loader.hardware import Hardware, free_gpu_bytes, free_ram_bytes
from h3run.loader.models import load_models
from h3run.loader.placement import choose_placement
from h3run.loader.profiles import Profile
from h3run.loader.shards import TensorSource
from h3run.loader.tensor_cache import TensorCache
from h3run.progress import Progress
from h3run.record.record import Routing
from h3run.routing.kernels import without_cudnn_attention
from h3run.routing.patch import Rules
from h3run.routing.probe import probe
from h3run.runner.conditioning import JOBS_IN_A_SWEEP
from h3run.runner.engine import Engine, initial_noise
from h3run.runner.job import Job
from h3run.runner.noise import pass_seed
from h3run.runner.sequence import Latents
from h3run.runner.stopwatch import Stopwatch
from h3run.runner.tokens import Tokenizer, Tokens
from h3run.schedule.keys import NO_KEYS, clause_for

_NEGATIVE_PROMPT = " "


@dataclass(frozen=True)
class Denoised:
    latents: Latents
    seed: int
    evaluations: int
    routing: list[Routing]


class Pipeline:
    def __init__(
        self,
        folder: Path,
        sources: Mapping[str, TensorSource],
        rules: Rules,
        hardware: Hardware,
        profile: Profile,
        cache: TensorCache,
        resident_blocks: int | None = None,
    ) -> None:
        self.hardware = hardware
        self._folder, self._sources, self._rules = folder, sources, rules
        self._profile, self._cache, self._resident_blocks = profile, cache, resident_blocks
        self._tokenizer = Tokenizer(folder)
        blueprint = Blueprint(folder)
        self._lora = blueprint.check(sources)
        self._footprint = blueprint.footprint(hardware, profile, self._lora)
        if resident_blocks is not None and not 0 <= resident_blocks <= (blocks := len(self._footprint.blocks)):
            raise InputError(f"--resident-blocks must be from 0 to this model's {blocks}, not {resident_blocks}")
        self._unfilled: Blueprint | None = blueprint
        self._most_rows_expected = 0
        self.loaded: Engine | None = None
        self.upcoming: deque[Job] = deque()  # checked jobs that will follow, whose texts can be encoded early

    def tokens(self, job: Job, pass_index: int, image: Image.Image) -> list[Tokens]:
        """The positive branch's, then with guidance the negative one's. Refuses clauses that cannot be placed."""
        clauses, frames = job.plan.clauses_of(pass_index), job.plan.pass_frames
        branches = [self._tokenizer.branch(job.prompt, image, clauses, frames)]
        if job.timeline.cfg_scale != 1:
            branches.append(
                self._tokenizer.branch(_NEGATIVE_PROMPT, image, [clause_for(NO_KEYS)] * len(clauses), frames)
            )
        for branch in branches:
            branch.layout.positions(self._rules)
            self._most_rows_expected = max(self._most_rows_expected, branch.layout.rows)
        return branches

    def engine(self, progress: Progress, rows: int = 0) -> Engine:
        """Placed for the longest sequence tokenized so far, and loaded again only if `rows` do not fit."""
        if self.loaded and rows <= self.loaded.models.placement.most_rows:
            return self.loaded
        self.unload()
        free_gpu = free_gpu_bytes(self.hardware.device) if self.hardware.is_cuda else None
        free = free_gpu, free_ram_bytes()
        try:
            placement = choose_placement(self._footprint, self._most_rows_expected, *free, self._resident_blocks)
        except RunError:  # a later job that is too large must not fail this one
            placement = choose_placement(self._footprint, rows, *free, self._resident_blocks)
        blueprint, self._unfilled = self._unfilled or Blueprint(self._folder), None
        models = load_models(
            blueprint, self._sources, self._lora, self._rules, self.hardware, self._profile, placement, progress
        )
        self.loaded = Engine(models, self._folder, self._rules, self._profile, self._cache)
        return self.loaded

    def unload(self) -> None:
        if self.loaded:
            self.loaded = None
            gc.collect()
            torch.cuda.empty_cache()

    def denoise(self, job: Job, pass_index: int, image: Image.Image, watch: Stopwatch, progress: Progress) -> Denoised:
        tokens = self.tokens(job, pass_index, image)
        seed = pass_seed(job.timeline.seed, pass_index)
        with self.hardware.running():
            with watch.stage("load"):
                engine = self.engine(progress, max(branch.layout.rows for branch in tokens))
            with watch.stage("encode_text"), without_cudnn_attention():
                texts = engine.embedder.embed(tokens, self._upcoming_tokens(job), progress)
            with watch.stage("condition"), without_cudnn_attention():
                branches = engine.branches(tokens, texts, image)
                noise = initial_noise(seed, tokens[0].layout, engine.models.transformer.config, self.hardware.device)
            with watch.stage("probe"), without_cudnn_attention():
                routing = [
                    Routing(
                        pass_index=pass_index,
                        branch="negative" if index else "positive",
                        rows=text.layout.rows,
                        layout=text.layout,
                        mask_sha256=text.layout.mask_sha256(self._rules.reads),
                        **asdict(probe(engine.models.transformer, branch.routes, text.layout, self._rules)),
                    )
                    for index, (text, branch) in enumerate(zip(tokens, branches, strict=True))
                ]
            with watch.stage("modulation"):
                velocity = engine.velocity(branches, job.timeline.cfg_scale, job.steps, progress)
            with watch.stage("denoise"):
                latents = engine.sample(velocity, noise, job.steps, progress)
        return Denoised(latents, seed, len(self._profile.evaluated_steps(job.steps)), routing)

    def _upcoming_tokens(self, current: Job) -> Iterator[Tokens]:
        """Jobs that differ only in their seed share a plan, and count as one."""
        groups = groupby(chain([current], self.upcoming), lambda job: id(job.plan))
        for _, seeds in islice(groups, 1, JOBS_IN_A_SWEEP):
            job = next(seeds)
            yield from self.tokens(job, 0, job.first_frame)
