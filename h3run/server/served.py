"""What the server knows of its model without loading it."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from h3run.loader.card import read_card
from h3run.loader.lora_choices import has_turbo, parse_loras
from h3run.routing.patch import DEFAULT_PATCH
from h3run.schedule.timeline import Defaults


@dataclass(frozen=True)
class Served:
    name: str
    notice: str | None
    defaults: Defaults
    has_turbo: bool
    patch: str

    @classmethod
    def of(cls, runner_options: Mapping[str, Any]) -> Self:
        model, loras = runner_options.get("model"), parse_loras(runner_options.get("loras", ()))
        card, name = read_card(model, loras), Path(model).absolute().name if model else "h3-world"
        return cls(name, card.notice, card.defaults, has_turbo(loras), runner_options.get("patch", DEFAULT_PATCH))
