"""The memory that a model will need, worked out from its shapes."""

from collections.abc import Container, Mapping

import torch
from torch import nn

from h3run.loader.folder import TEXT_LAYERS
from h3run.model.blueprint import TEXT_LAYER_PREFIX, VOCABULARY, Blueprint
from h3run.model.hardware import Hardware
from h3run.model.memory.placement import Footprint
from h3run.model.modulation import TABLE_LINES
from h3run.model.projection import STOCK_LAYERS, layer_matmuls, projection_bytes
from h3run.model.vaes import decoder_dtype
from h3run.model.weights.lora import Loras
from h3run.model.weights.shards import READ_AHEAD_BYTES
from h3run.model.weights.tensors import TensorSource

_CHUNK_BYTES_PER_ROW = 40_000  # the VAE's decoded chunks in float32, which every process holds whole
_HEADROOM = 1.5  # over the tensors that are alive at a block's widest point


def footprint_of(
    blueprint: Blueprint,
    sources: Mapping[str, TensorSource],
    loras: Loras,
    hardware: Hardware,
    matmul: str | None = None,
    eight_bit_blocks: Container[int] = (),
) -> Footprint:
    formats, text_formats = sources["transformer"].formats, sources["text_encoder"].formats
    transformer, config, size = blueprint.transformer, blueprint.transformer.config, hardware.dtype.itemsize

    def block_bytes(prefix: str, its_matmul: str | None) -> int:
        total = 0
        for layer, layer_matmul in layer_matmuls(prefix, formats, its_matmul).items():
            names = [prefix + name for name in STOCK_LAYERS[layer]]
            outputs, inputs = transformer.get_submodule(names[0]).weight.shape
            stored = formats.get(f"{names[0]}.weight")
            total += projection_bytes(outputs * len(names), inputs, loras.rank(names), stored, layer_matmul, size)
        return total

    def text_bytes(module: nn.Module, prefix: str) -> int:
        """A module's size as stored, with a quantized weight's float32 scales for its rows and any for its inputs."""
        total = 0.0
        for name, weight in module.named_parameters():
            if stored := text_formats.get(prefix + name):
                outputs, inputs = weight.shape
                total += outputs * inputs * stored.bytes_a_weight + 4 * (outputs + stored.scales_input * inputs)
            else:
                total += weight.numel() * size
        return int(total)

    text = blueprint.text_encoder.language_model
    blocks = [
        block_bytes(f"transformer_blocks.{index}.", matmul if index in eight_bit_blocks else None)
        for index in range(config.num_layers)
    ]
    refiner = sum(
        block_bytes(f"token_refiner.refiner_blocks.{index}.", None) for index in range(config.num_refiner_layers)
    )
    ends = _count(transformer) - _count(transformer.transformer_blocks) - _count(transformer.token_refiner)
    decoder = _count(blueprint.vae.decoder.transformer_blocks)
    full_precision = _count(blueprint.vae) - decoder + _count(blueprint.audio_vae)

    inner = config.num_attention_heads * config.attention_head_dim
    in_the_mlp = (6 if matmul == "int8" else 4) * config.ffn_dim  # an integer matmul comes out in 32 bits
    processes, text_encoder = hardware.group.size, _count(blueprint.text_encoder) * size
    per_row = 4 * config.hidden_size + max((8 if processes == 1 else 12) * inner, in_the_mlp)  # with what is exchanged
    return Footprint(
        blocks=blocks,
        decoder=decoder * decoder_dtype(hardware).itemsize,
        others=refiner + ends * size + full_precision * torch.float32.itemsize,
        # The text encoder's vocabulary is never on the device, so its size stands in for the activations.
        least_working=text_encoder,
        working_per_row=int(per_row * size * _HEADROOM / processes) + (_CHUNK_BYTES_PER_ROW if processes > 1 else 0),
        reading=min(READ_AHEAD_BYTES, sum(blocks)),
        table=config.num_layers * TABLE_LINES * 6 * config.hidden_size * size,
        processes=processes,
        vision_tower=_count(blueprint.text_encoder.visual) * size,
        text_layer=max(text_bytes(text.layers[0], TEXT_LAYER_PREFIX.format(index)) for index in range(TEXT_LAYERS)),
        text_layers=len(hardware.group.shares(TEXT_LAYERS)[0]),
        vocabulary=text_bytes(text.embed_tokens, VOCABULARY.removesuffix("weight")),
    )


def _count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
