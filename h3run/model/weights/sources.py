"""A model's files, opened as sources of tensors with diffusers' names, whatever their packaging."""

from collections.abc import Mapping
from contextlib import suppress
from inspect import signature
from typing import Any

from diffusers import AutoencoderKLMiniMaxH3, MiniMaxH3Transformer3DModel

from h3run.documents import errors_in
from h3run.errors import H3RunError
from h3run.loader.lora_choices import TURBO
from h3run.loader.loras import LoraFile, default_checkpoint
from h3run.loader.pin import load_pin
from h3run.loader.qkv_order import qkv_order
from h3run.loader.weights import Weights
from h3run.model.weights import renaming
from h3run.model.weights.comfy_quant import QuantizedShards
from h3run.model.weights.lora import LoraSource
from h3run.model.weights.shards import Shards
from h3run.model.weights.tensors import TensorSource
from h3run.progress import Progress, silent

# A tensor that only MiniMax's own names, or ComfyUI's, have.
_FOREIGN_NAMES = {
    "transformer": "condition_proj.weight",
    "text_encoder": "model.embed_tokens.weight",
    "vae": "decoder.x_embedder.weight",
}


def open_sources(weights: Weights, progress: Progress = silent) -> dict[str, TensorSource]:
    sources: dict[str, TensorSource] = {
        part: QuantizedShards(Shards(paths)) for part, paths in weights.files.parts.items()
    }
    for part, foreign_name in _FOREIGN_NAMES.items():
        if foreign_name in sources[part].shapes:
            with errors_in(weights.files.parts[part][0]):
                sources[part] = renaming.Renamed(sources[part], _rule(part, weights, progress))
    return sources


def _rule(part: str, weights: Weights, progress: Progress) -> renaming.Rule:
    files, config = weights.files, weights.configs.parts[part]
    if part == "transformer":
        order = qkv_order(files.parts[part], files.card.qkv_order, files.has_minimax_config, progress)
        return renaming.transformer_rule(_with_defaults(MiniMaxH3Transformer3DModel, config), order == "interleaved")
    if part == "vae":
        return renaming.vae_rule(_with_defaults(AutoencoderKLMiniMaxH3, config))
    return renaming.text_encoder_rule


def open_loras(weights: Weights) -> list[LoraSource]:
    """The checkpoint, and then the further LoRAs."""
    files = [LoraFile(str(weights.lora), weights.lora)] if weights.lora else []
    sources = []
    for file in (*files, *weights.further):
        shards = Shards([file.path])
        header = {"alpha": str(load_pin().turbo.alpha)} if file.name == TURBO else shards.metadata
        sources.append(LoraSource(file.name, shards, file.strength, header))
    return sources


def original_lora(weights: Weights) -> TensorSource | None:
    """The LoRA that the model would run with by default, if it can be had."""
    with suppress(H3RunError):
        return Shards([default_checkpoint(weights.files.folder)])
    return None


def _with_defaults(model_class: type, config: Mapping[str, Any]) -> dict[str, Any]:
    return {name: parameter.default for name, parameter in signature(model_class).parameters.items()} | dict(config)
