"""The patched model, from one description. It loads when a pass needs it, and stays loaded."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from h3run.errors import InputError, RunError
from h3run.loader.folder import Configs
from h3run.model import checks
from h3run.model.blueprint import Blueprint
from h3run.model.embedder import Embedder
from h3run.model.hardware import Hardware
from h3run.model.kernels import Kernels
from h3run.model.memory.footprint import footprint_of
from h3run.model.memory.placement import Demand, Memory, Placement, choose_placement
from h3run.model.modulation import Modulation
from h3run.model.profiles import Profile
from h3run.model.tensor_cache import TensorCache
from h3run.model.text_encoder import TextEncoder
from h3run.model.tokens import Tokenizer
from h3run.model.transformer import Transformer
from h3run.model.vaes import Vaes
from h3run.model.weights.lora import Loras, LoraSource
from h3run.model.weights.tensors import TensorSource
from h3run.progress import Progress, Stage
from h3run.routing.layout import Layout
from h3run.routing.patch import Rules

_GROWTH_BETWEEN_CHECKS = 1.1  # some kernels go wrong only on long sequences


@dataclass(frozen=True)
class Description:
    configs: Configs
    sources: Mapping[str, TensorSource]
    loras: Sequence[LoraSource]
    rules: Rules
    hardware: Hardware
    profile: Profile
    cache: TensorCache
    resident_blocks: int | None = None
    origins: Mapping[str, Path] = field(default_factory=dict)  # of each part, for messages

    def blueprint(self) -> Blueprint:
        return Blueprint(self.configs, {part: source.shapes for part, source in self.sources.items()})


class Model:
    """Making one checks the tensors' names and shapes. Call its methods within `hardware.running()`."""

    def __init__(self, description: Description) -> None:
        self.description, self.hardware, self.rules = description, description.hardware, description.rules
        self.tokenizer = Tokenizer(description.configs.folder)
        blueprint = description.blueprint()
        blueprint.check(description.sources, description.origins)
        self.config, self.loras = blueprint.transformer.config, Loras(description.loras, blueprint.transformer)
        blocks, asked = self.config.num_layers, description.resident_blocks
        if asked is not None and not 0 <= asked <= blocks:
            raise InputError(f"`resident_blocks` must be from 0 to this model's {blocks}, not {asked}")
        profile, formats = description.profile, description.sources["transformer"].formats.values()
        self.kernels = Kernels(self.hardware, profile, self.rules, self.config.attention_head_dim, formats)
        eight_bit = profile.eight_bit_blocks(blocks)
        self.footprints = {  # each 8-bit matmul may yet give way to the next
            matmul: footprint_of(blueprint, description.sources, self.loras, self.hardware, matmul, eight_bit)
            for matmul in (None, *self.hardware.matmuls_for(profile))
        }
        self.placement: Placement | None = None  # the last that was chosen
        self._most_resident, self._may_keep_text = blocks, True
        self._checked_rows = 0
        self._has_ends = self._is_placed = False
        self._take_over(blueprint)

    def load(self, layout: Layout, steps: int, ahead: Sequence[Demand], progress: Progress) -> None:
        """Get ready for a pass, leaving room for the largest that may follow. If it is refused, nothing changes."""
        if not self._checked_rows:
            checks.check_matmul(self.kernels, self.hardware, self.config.hidden_size, self.config.ffn_dim)
        demand = Demand(layout.rows, steps)
        # The passes ahead, largest first. One that cannot fit must neither fail this pass nor hide the next largest.
        aims = sorted({Demand(*map(max, demand, other)) for other in (demand, *ahead)}, reverse=True)
        if not (self._is_placed and self.placement and self.placement.suits(demand, aims[0])):
            chosen = self._choose_placement(aims)
            self.placement, self._is_placed = chosen if self._may_keep_text else replace(chosen, text_layers=0), False

        # Checking kernels needs room for a block: so before the first load, and later only after blocks have moved.
        is_unchecked = layout.rows > self._checked_rows * _GROWTH_BETWEEN_CHECKS
        if self._has_ends:
            self._place(self.placement, progress)
        if is_unchecked:
            self._check_kernels(layout, progress)
        if not self._has_ends:
            self._load_ends(progress)
            self._place(self.placement, progress)
        if is_unchecked:
            checks.check_decoder(self.kernels, self.hardware, layout, self.vaes, progress)
            self._checked_rows = layout.rows

    def unload(self) -> None:
        with self.hardware.running():
            if self._has_ends or self.hardware.group.size > 1:  # after a failure, the processes may differ
                self._take_over(self.description.blueprint())
                self.hardware.release_memory()

    def stream_more(self) -> bool:
        """After running out of memory: have the next load leave twice the working room, if anything can still go."""
        if self.placement is None or not self.placement.resident:
            return False
        footprint = self.placement.footprint
        missing = footprint.working(self.placement.demand.rows) - self.placement.text_encoder_bytes
        leaving = max(0, math.ceil(missing / min(footprint.blocks)))
        self._most_resident = max(0, self.placement.resident - leaving)
        self._may_keep_text = self._is_placed = False
        return True

    def _choose_placement(self, aims: Sequence[Demand]) -> Placement:
        footprint = self.footprints[self.kernels.matmul]
        on_device = self.transformer.device_bytes + self.vaes.device_bytes + self.text_encoder.device_bytes
        in_ram = self.transformer.blocks.ram_bytes + self.text_encoder.ram_bytes
        own = self.hardware.free_memory().plus(on_device, in_ram, footprint.processes)
        memory, asked = Memory.least(self.hardware.group.from_each(own)), self.description.resident_blocks
        counts: Sequence[int] = range(self._most_resident + 1) if asked is None else [min(asked, self._most_resident)]
        for aim in aims[:-1]:
            with suppress(RunError):
                return choose_placement(footprint, aim, memory, counts)
        return choose_placement(footprint, aims[-1], memory, counts)

    def _take_over(self, blueprint: Blueprint) -> None:
        """Start again with parts that hold no weights."""
        sources, cache, profile = self.description.sources, self.description.cache, self.description.profile
        self.transformer = Transformer(
            blueprint.transformer, sources["transformer"], self.loras, self.hardware, profile, self.kernels
        )
        self.vaes = Vaes(blueprint.vae, blueprint.audio_vae, sources["vae"], sources["audio_vae"], self.hardware)
        self.text_encoder = TextEncoder(blueprint.text_encoder, sources["text_encoder"], self.hardware)
        self.embedder = Embedder(self.tokenizer, self.text_encoder, cache)
        self.modulation = Modulation(self.transformer, cache, self.hardware.group)
        self._has_ends = self._is_placed = False

    def _check_kernels(self, layout: Layout, progress: Progress) -> None:
        progress(Stage.CHECK_KERNELS, 0, 2)
        heads, dim = self.config.num_attention_heads, self.config.attention_head_dim
        checks.check_attention(self.kernels, self.hardware, layout, self.rules, heads, dim)
        self.transformer.apply_kernels()
        progress(Stage.CHECK_KERNELS, 1, 2)
        checks.check_blocks(self.kernels, self.hardware, layout, self.rules, self.transformer)
        progress(Stage.CHECK_KERNELS, 2, 2)

    def _load_ends(self, progress: Progress) -> None:
        progress(Stage.LOAD_MODEL, 0, 2)
        self.transformer.apply_kernels()
        self.transformer.load_ends()
        progress(Stage.LOAD_MODEL, 1, 2)
        self.vaes.load_ends()
        self._has_ends = True
        progress(Stage.LOAD_MODEL, 2, 2)

    def _place(self, placement: Placement, progress: Progress) -> None:
        if self._is_placed:
            return
        # Whatever leaves the device goes before anything comes.
        self.text_encoder.place(placement.text_layers, placement.keeps_vocabulary)
        if placement.decoder_from_files:
            self.vaes.place_decoder(from_files=True)
        self.transformer.blocks.place(placement.from_ram, placement.from_files, progress)
        self.vaes.place_decoder(placement.decoder_from_files)
        self._most_resident, self._may_keep_text, self._is_placed = self.config.num_layers, True, True
