"""What the server knows of its model without loading it."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from h3run.files import json_sha256
from h3run.loader.card import read_card
from h3run.loader.digests import signature
from h3run.loader.lora_choices import has_turbo, parse_loras
from h3run.loader.weights import Weights, locate
from h3run.record.record import Build
from h3run.routing.patch import DEFAULT_PATCH, load_patch
from h3run.schedule.timeline import Defaults


@dataclass(frozen=True)
class ModelInfo:
    name: str
    notice: str | None
    defaults: Defaults
    has_turbo: bool
    patch: str
    options: Mapping[str, Any]  # of its `Runner`

    @classmethod
    def of(cls, runner_options: Mapping[str, Any]) -> Self:
        model, loras = runner_options.get("model"), parse_loras(runner_options.get("loras", ()))
        card, name = read_card(model, loras), Path(model).absolute().name if model else "h3-world"
        patch = runner_options.get("patch", DEFAULT_PATCH)
        return cls(name, card.notice, card.defaults, has_turbo(loras), patch, runner_options)

    def hash_id(self, build: Build) -> str:
        """Of what the model computes, wherever its files are. The device, precision and profile may differ."""
        hashes = build.model_dump(include={"weights_sha256", "lora_sha256", "loras", "patch_sha256"})
        return f"hash:{json_sha256([hashes, self._shifts])}"

    def files_id(self) -> str:
        """Stands in for `hash_id` until the weights are hashed, which takes minutes. It changes if any file does."""
        weights = self._weights
        paths = [*sorted(weights.files.named.values()), weights.lora, *(lora.path for lora in weights.further)]
        files, strengths = [path and signature(path) for path in paths], [lora.strength for lora in weights.further]
        return f"files:{json_sha256([files, strengths, load_patch(self.patch).sha256, self._shifts])}"

    @cached_property
    def _weights(self) -> Weights:
        return locate(self.options.get("model"), self.options.get("checkpoint"), self.options.get("loras", ()))

    @property
    def _shifts(self) -> list[float | None]:
        return [self.options.get("video_shift"), self.options.get("audio_shift")]
