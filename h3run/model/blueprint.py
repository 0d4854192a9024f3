"""The model's parts built empty from their configs, and checked against the tensors that will fill them."""

import json
import warnings
from collections.abc import Mapping
from copy import deepcopy
from functools import cache
from typing import Any

from accelerate import init_empty_weights
from diffusers import AutoencoderKLMiniMaxH3, AutoencoderKLMiniMaxH3Audio, MiniMaxH3Transformer3DModel
from torch import nn
from transformers import Qwen3VLConfig, Qwen3VLModel

from h3run.documents import errors_in
from h3run.errors import InputError
from h3run.loader.folder import TEXT_LAYERS, WEIGHTED, Configs
from h3run.model.hardware import TORCH_LOCK
from h3run.model.weights import pruned
from h3run.model.weights.tensors import Shapes, TensorSource, check_fit, shapes_of

TEXT_LAYER_PREFIX = "model.language_model.layers.{}."
VOCABULARY = "model.language_model.embed_tokens.weight"


class Blueprint:
    """The model with no weights. The text encoder has one layer, which stands in for each of the fifty in turn.

    `stored` are the shapes in each part's files, which tell whether it is pruned or its weight norm is folded.
    """

    def __init__(self, configs: Configs, stored: Mapping[str, Shapes] | None = None) -> None:
        parts, stored = deepcopy(dict(configs.parts)), stored or {}
        text_config = Qwen3VLConfig.from_dict(parts["text_encoder"])
        text_config.text_config.num_hidden_layers = 1
        with TORCH_LOCK, init_empty_weights(), warnings.catch_warnings(action="ignore", category=FutureWarning):
            self.transformer = MiniMaxH3Transformer3DModel.from_config(parts["transformer"])
            self.vae = AutoencoderKLMiniMaxH3.from_config(parts["vae"])
            self.text_encoder = Qwen3VLModel(text_config)
            if table := stored.get("transformer", {}).get(pruned.TABLE):
                pruned.prune(self.transformer, *table)
            is_folded = "decoder.conv_pre.weight" in stored.get("audio_vae", {})
            self.audio_vae = deepcopy(_empty_audio_vae(json.dumps(parts["audio_vae"]), is_folded))
        # H3 takes the text's hidden state before any final norm.
        self.text_encoder.language_model.norm = nn.Identity()

    def shapes(self) -> dict[str, dict[str, tuple[int, ...]]]:
        """Every tensor that a run reads, by component."""
        text = shapes_of(self.text_encoder, "model.")
        for index in range(1, TEXT_LAYERS):
            text |= shapes_of(self.text_encoder.language_model.layers[0], TEXT_LAYER_PREFIX.format(index))
        return {part: text if part == "text_encoder" else shapes_of(getattr(self, part)) for part in WEIGHTED}

    def check(self, sources: Mapping[str, TensorSource], names: Mapping[str, object]) -> None:
        """Refuse tensors that do not fit the parts. `names` say where each part came from."""
        for part, wanted in self.shapes().items():
            with errors_in(f"the {part}, {names[part]}" if part in names else f"the {part}"):
                check_fit(wanted, sources[part])
                if part == "transformer" and (unused := sources[part].shapes.keys() - wanted.keys()):
                    raise InputError(f"{min(unused)} has no place in the model that its config gives")


@cache
def _empty_audio_vae(config: str, is_folded: bool) -> Any:
    """The audio VAE's decoder alone. Cached, since it is slower to build than all the rest, and quick to copy."""
    vae = AutoencoderKLMiniMaxH3Audio.from_config(json.loads(config))
    del vae.encoder, vae.pre_block, vae.mean_proj, vae.logs_proj
    for layer in [layer for layer in vae.modules() if hasattr(layer, "weight_g")]:
        if is_folded:
            nn.utils.remove_weight_norm(layer)
        else:
            layer.weight = None  # weight norm computes it on each call
    return vae
