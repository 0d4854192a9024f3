"""A model with random weights, made on the device as they are asked for. Time depends on shapes, not on values."""

from dataclasses import replace

import torch

from h3run.loader.folder import Configs
from h3run.loader.model_files import MINI
from h3run.loader.pin import load_pin
from h3run.model.blueprint import VOCABULARY, Blueprint
from h3run.model.projection import STOCK_LAYERS
from h3run.model.weights import pruned
from h3run.model.weights.lora import LoraSource, lora_layers, tensor_names
from h3run.model.weights.quantized import NVFP4, Format, group_for
from h3run.model.weights.tensors import RandomTensors, Shapes, TensorSource
from h3run.resources import PACKAGE, read_config

_LORA_RANK, _TURBO_RANK = 32, 128
_WIDENED = {"hidden_size": 1024, "num_attention_heads": 16, "ffn_dim": 2816, "num_layers": 4}
_PRUNED_TABLE = (1025, 8)


def random_configs(full_size: bool, is_widened: bool = False) -> Configs:
    """H3-World's or mini's, with mini's tokenizer. Widened, mini's has work enough for several CPU processes."""
    mini = Configs.of_diffusers(PACKAGE / MINI)
    if not full_size:
        transformer = {**mini.parts["transformer"], **(_WIDENED if is_widened else {})}
        return replace(mini, parts={**mini.parts, "transformer": transformer})
    text_encoder = dict(mini.parts["text_encoder"])
    for section, sizes in read_config("bench").items():
        text_encoder[section] |= sizes
    statistics = {"latents_mean": [0.0] * 32, "latents_std": [1.0] * 32}
    parts = {"transformer": {}, "text_encoder": text_encoder, "vae": {}, "audio_vae": statistics}
    return replace(mini, parts=parts, video_shift=12.0)


def random_weights(
    configs: Configs, compact: bool = False, turbo: bool = False
) -> tuple[dict[str, TensorSource], list[LoraSource]]:
    """With a LoRA like H3-World's. A `compact` transformer is pruned and rotated INT8, and its text encoder NVFP4."""
    blueprint = Blueprint(configs, {"transformer": {pruned.TABLE: _PRUNED_TABLE}} if compact else None)
    shapes = blueprint.shapes()
    stock = tuple(f".{name}.weight" for names in STOCK_LAYERS.values() for name in names)
    matrices = {name: shape for name, shape in shapes["transformer"].items() if name.endswith(stock)}
    formats = {
        name: Format(torch.int8, rotation=group_for(shape[1]))
        for name, shape in matrices.items()
        if compact and name.startswith("transformer_blocks.")
    }
    sources: dict[str, TensorSource] = {part: RandomTensors(tensors) for part, tensors in shapes.items()}
    sources["transformer"] = RandomTensors(shapes["transformer"], formats)
    if compact:
        text = shapes["text_encoder"]
        text_formats = {name: Format(NVFP4) for name in text if ".layers." in name and name.endswith("_proj.weight")}
        sources["text_encoder"] = RandomTensors(text, text_formats | {VOCABULARY: Format(torch.int8)})

    layers = {layer: (outputs, inputs) for _, layer, inputs, outputs in lora_layers(blueprint.transformer)}
    loras = [LoraSource("H3-World's", _random_lora(layers, _LORA_RANK))]
    if turbo:
        every_matrix = {name.removesuffix(".weight"): shape for name, shape in matrices.items()}
        header = {"alpha": str(load_pin().turbo.alpha)}
        loras.append(LoraSource("turbo", _random_lora(every_matrix, _TURBO_RANK), header=header))
    return sources, loras


def _random_lora(layers: Shapes, rank: int) -> RandomTensors:
    shapes: dict[str, tuple[int, ...]] = {}
    for layer, (outputs, inputs) in layers.items():
        shapes |= zip(tensor_names(layer), [(rank, inputs), (outputs, rank)], strict=True)
    return RandomTensors(shapes)
