"""Write a model's weight files with their real names, shapes and shards, but holes where the large matrices are."""

import json
import warnings
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from diffusers import AutoencoderKLMiniMaxH3, AutoencoderKLMiniMaxH3Audio, MiniMaxH3Transformer3DModel
from transformers import Qwen3VLConfig, Qwen3VLForConditionalGeneration

from benchmarks import layouts
from h3run import internals
from h3run.loader.folder import CONFIG_FILES, WEIGHTED, Configs, read_json
from h3run.loader.loras import LORA_FILE
from h3run.loader.model_files import CARD_FILE
from h3run.machine.random_model import random_weights

LAYOUTS = ("diffusers", "FL2VA", "compact")


def write_model(source: Path, folder: Path, layout: str) -> None:
    """`source` is a model's folder, which needs no weights: its indexes say which shard has which tensor."""
    configs = Configs.of_diffusers(source)
    parts = {part: _stock_tensors(part, configs.parts[part]) for part in WEIGHTED}
    if layout == "diffusers":
        for part in CONFIG_FILES:
            layouts.copy_small_files(source / part, folder / part)
        for part in WEIGHTED:  # the audio's weights are normalised, which zeros cannot be
            layouts.write_shards(folder / part, parts[part], "diffusion_pytorch_model.safetensors", part != "audio_vae")
    elif layout == "FL2VA":
        index = source / "FL2VA/transformer/model.safetensors.index.json"
        layouts.write_fl2va(source, parts, folder / "FL2VA", read_json(index)["weight_map"] if index.exists() else None)
    else:
        layouts.write_comfyui(compact_parts(configs, parts), folder)
    if layout == "compact" or not configs.is_full_size:
        (folder / CARD_FILE).write_text(f"configs = {json.dumps(str(source.absolute()))}\n")

    [lora] = random_weights(configs)[1]
    tensors = {
        name: torch.empty(shape, dtype=torch.bfloat16, device="meta") for name, shape in lora.tensors.shapes.items()
    }
    layouts.write_safetensors(folder / LORA_FILE, tensors, holes=False)


def compact_parts(configs: Configs, stock: layouts.Parts) -> layouts.Parts:
    """A pruned transformer in rotated INT8, a text encoder in NVFP4, and a video VAE in fp16."""
    parts = layouts.comfyui_parts(configs, stock)
    pruned = {"adaln_t_table": torch.empty(1025, 8, device="meta")}
    for name, values in parts["transformer"].items():
        if "adaln_proj" in name:
            pruned[name] = (values[:, :8] if values.ndim == 2 else values).half()
        elif not name.startswith("time_embedder"):
            pruned[name] = values
    group = 256 if configs.is_full_size else 16
    parts["transformer"] = layouts.quantised(pruned, r"^blocks.*(qkv_proj|out_proj|fc\d)", "int8_tensorwise", group)
    encoder = layouts.quantised(parts["text_encoder"], r"^model\.layers.*_proj", "nvfp4")
    parts["text_encoder"] = layouts.quantised(encoder, "embed_tokens", "int8_tensorwise")
    parts["vae"] = {name: values.half() for name, values in parts["vae"].items()}
    return parts


def _stock_tensors(part: str, config: Any) -> layouts.Tensors:
    """With the parts that a run never reads, in the types that MiniMax stores."""
    with init_empty_weights(), warnings.catch_warnings(action="ignore", category=FutureWarning):
        model = {
            "transformer": MiniMaxH3Transformer3DModel.from_config,
            "vae": AutoencoderKLMiniMaxH3.from_config,
            "audio_vae": AutoencoderKLMiniMaxH3Audio.from_config,
            "text_encoder": lambda fields: Qwen3VLForConditionalGeneration(Qwen3VLConfig.from_dict(fields)),
        }[part](deepcopy(config))
    full_precision = set(internals.full_precision_parts(model) or ())

    def dtype(name: str) -> torch.dtype:
        return torch.float32 if part.endswith("vae") or full_precision & set(name.split(".")) else torch.bfloat16

    return {name: values.to("meta", dtype(name)) for name, values in model.state_dict().items()}
