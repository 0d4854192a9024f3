"""What can be said of a model before its weights are found. For planning, so it imports no Hub client."""

from collections.abc import Iterable
from pathlib import Path

from h3run.loader.lora_choices import LoraChoice, has_turbo
from h3run.loader.model_files import COMPACT, Card, ModelFiles, find_model
from h3run.loader.pin import load_pin

_COMFYUI_NOTICE = "These are ComfyUI's weights, which only approximate the pinned model."
_TURBO_NOTICE = "turbo was made for the base model: nobody has measured it with H3-World."


def read_card(model: str | Path | None, loras: Iterable[LoraChoice] = ()) -> Card:
    return card_of(model, None if model is None or model == COMPACT else find_model(model), loras)


def card_of(model: str | Path | None, files: ModelFiles | None, loras: Iterable[LoraChoice]) -> Card:
    """The model's own notice and defaults, with what its kind of weights and its LoRAs add."""
    card = files.card if files else Card()
    notices, defaults = [card.notice], card.defaults
    if model == COMPACT or (files and files.is_comfyui):
        notices.append(_COMFYUI_NOTICE)
    if has_turbo(loras):
        notices.append(_TURBO_NOTICE)
        defaults = defaults.model_copy(update={"steps": load_pin().turbo.steps})
    return card.model_copy(update={"notice": " ".join(filter(None, notices)) or None, "defaults": defaults})


def is_full_size(model: str | Path | None) -> bool:
    configs = None if model is None or model == COMPACT else find_model(model).own_configs()
    return configs is None or configs.is_full_size
