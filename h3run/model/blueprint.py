"""The model's parts built empty from their configs, and checked against the tensors that will fill them."""

import warnings
from collections.abc import Container, Mapping
from pathlib import Path

import torch
from accelerate import init_empty_weights
from diffusers import AutoencoderKLMiniMaxH3, AutoencoderKLMiniMaxH3Audio, MiniMaxH3Transformer3DModel
from torch import nn
from transformers import Qwen3VLConfig, Qwen3VLModel

from h3run.errors import InputError
from h3run.loader.folder import TEXT_LAYERS, WEIGHTED, read_json
from h3run.loader.weights import Weights
from h3run.model.hardware import TORCH_LOCK, Hardware
from h3run.model.lora import Lora
from h3run.model.modulation import TABLE_LINES
from h3run.model.placement import Footprint
from h3run.model.projection import padded_rank
from h3run.model.shards import READ_AHEAD_BYTES, Shards
from h3run.model.tensors import TensorSource, check_fit, shapes_of
from h3run.model.vaes import decoder_dtype

LORA = "lora"
TEXT_LAYER_PREFIX = "model.language_model.layers.{}."
_HEADROOM = 1.5  # over the tensors that are alive at a block's widest point


def open_sources(weights: Weights) -> dict[str, TensorSource]:
    paths = [weights.folder / name for name in weights.files if name.endswith(".safetensors")]
    sources: dict[str, TensorSource] = {
        part: Shards(path for path in paths if path.parent.name == part) for part in WEIGHTED
    }
    return sources | ({LORA: Shards([weights.lora])} if weights.lora else {})


class Blueprint:
    """Holds no weights. The text encoder has one layer, which stands in for each of the fifty in turn."""

    def __init__(self, folder: Path) -> None:
        configs = {part: read_json(folder / part / "config.json") for part in WEIGHTED}
        text_config = Qwen3VLConfig.from_dict(configs["text_encoder"])
        text_config.text_config.num_hidden_layers = 1
        with TORCH_LOCK, init_empty_weights(), warnings.catch_warnings(action="ignore", category=FutureWarning):
            self.transformer = MiniMaxH3Transformer3DModel.from_config(configs["transformer"])
            self.vae = AutoencoderKLMiniMaxH3.from_config(configs["vae"])
            self.audio_vae = AutoencoderKLMiniMaxH3Audio.from_config(configs["audio_vae"])
            self.text_encoder = Qwen3VLModel(text_config)
        # Audio is only ever decoded, and H3 takes the text's hidden state before any final norm.
        del self.audio_vae.encoder, self.audio_vae.pre_block, self.audio_vae.mean_proj, self.audio_vae.logs_proj
        self.text_encoder.language_model.norm = nn.Identity()

    def shapes(self) -> dict[str, dict[str, tuple[int, ...]]]:
        """Every tensor that a run reads, by component."""
        text = shapes_of(self.text_encoder, "model.")
        for index in range(1, TEXT_LAYERS):
            text |= shapes_of(self.text_encoder.language_model.layers[0], TEXT_LAYER_PREFIX.format(index))
        return {part: text if part == "text_encoder" else shapes_of(getattr(self, part)) for part in WEIGHTED}

    def check(self, sources: Mapping[str, TensorSource]) -> Lora | None:
        shapes = self.shapes()
        for part, wanted in shapes.items():
            check_fit(part, wanted, sources[part])
        if unused := sources["transformer"].shapes.keys() - shapes["transformer"].keys():
            raise InputError(f"the transformer's tensor {min(unused)} has no place in the model that its config gives")
        return Lora(sources[LORA], self.transformer) if LORA in sources else None

    def footprint(self, hardware: Hardware, fp8_blocks: Container[int], lora: Lora | None) -> Footprint:
        config, size = self.transformer.config, hardware.dtype.itemsize
        inner = config.num_attention_heads * config.attention_head_dim
        block = self.transformer.transformer_blocks[0]
        rank = padded_rank(lora.rank) if lora else 0
        matrices = _count(block) - _count(block.adaln_proj) + rank * (3 * inner + config.hidden_size)
        lora_down = rank * (config.hidden_size + inner) * size
        blocks = [matrices * (1 if index in fp8_blocks else size) + lora_down for index in range(config.num_layers)]

        ends = _count(self.transformer) - _count(self.transformer.transformer_blocks)
        decoder = _count(self.vae.decoder.transformer_blocks)
        full_precision = _count(self.vae) - decoder + _count(self.audio_vae)
        widest = 4 * config.hidden_size + max(8 * inner, 4 * config.ffn_dim)
        return Footprint(
            blocks=blocks,
            decoder=decoder * decoder_dtype(hardware).itemsize,
            others=ends * size + full_precision * torch.float32.itemsize,
            # Its vocabulary is never loaded, and stands for the activations: of the text encoder, or of decoding.
            least_working=_count(self.text_encoder) * size,
            working_per_row=int(widest * size * _HEADROOM),
            reading=min(READ_AHEAD_BYTES, sum(blocks)),
            table=config.num_layers * TABLE_LINES * 6 * config.hidden_size * size,
        )


def _count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
