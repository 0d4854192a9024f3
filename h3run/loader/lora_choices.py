"""Further LoRAs, as people name them."""

import math
from collections.abc import Iterable
from pathlib import Path

from h3run.errors import InputError

TURBO = "turbo"

LoraChoice = str | Path | tuple[str | Path, float]
"""A file or `turbo`. A strength follows a colon, or is the pair's second part."""


def parse_loras(choices: LoraChoice | Iterable[LoraChoice]) -> list[tuple[str, float]]:
    """Each LoRA's name or path, and its strength."""
    parsed = []
    for choice in [choices] if isinstance(choices, str | Path) else choices:
        name, strength = choice if isinstance(choice, tuple | list) else _split(str(choice))
        if not math.isfinite(strength):
            raise InputError(f"the strength of the LoRA {name} should be a finite number, not {strength}")
        parsed.append((str(name), float(strength)))
    return parsed


def _split(written: str) -> tuple[str, float]:
    name, _, strength = written.rpartition(":")
    try:
        return (written, 1) if not name or Path(written).is_file() else (name, float(strength))
    except ValueError:
        return written, 1


def has_turbo(loras: Iterable[LoraChoice]) -> bool:
    return TURBO in dict(parse_loras(loras))
