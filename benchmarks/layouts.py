"""Write a model in MiniMax's or ComfyUI's layout, for tests and benchmarks. It shares no code with the readers.

Tensors on the meta device stand for any values. The large ones become holes in sparse files.
"""

import json
import re
import shutil
from collections.abc import Mapping
from functools import reduce
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from h3run.loader.folder import TEXT_LAYERS, Configs

Tensors = dict[str, Tensor]
Parts = Mapping[str, Tensors]

_DTYPE_NAMES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16", torch.int8: "I8", torch.uint8: "U8"}
_DTYPE_NAMES[torch.float8_e4m3fn] = "F8_E4M3"
_LEAST_FOR_A_HOLE = 2**20  # values
_TRANSFORMER_NAMES = {
    r"^transformer_blocks|refiner_blocks": "blocks",
    r"^proj_in": "video_patch_proj",
    r"^audio_proj_in": "audio_patch_proj",
    r"^proj_out": "final_layer.video_out",
    r"^audio_proj_out": "final_layer.audio_out",
    r"^context_embedder": "condition_proj",
    r"^norm_out\.norm": "final_layer.norm",
    r"^norm_out\.linear": "final_layer.adaln_proj.linear",
    r"linear_1": "proj_in",
    r"linear_2": "proj_out",
    r"norm_([qk])": r"\1_norm",
    r"to_out\.0": "out_proj",
    r"to_qkv": "qkv_proj",
    r"ff\.net\.0\.proj": "mlp.fc1",
    r"ff\.net\.2": "mlp.fc2",
}
_VAE_NAMES = {
    r"down_blocks\.(\d+)\.resnets": r"down.\1.block",
    r"down_blocks\.(\d+)\.downsamplers\.0": r"down.\1.downsample",
    r"conv_shortcut": "nin_shortcut",
    r"decoder\.proj_in": "decoder.x_embedder",
    r"to_out\.0": "to_out",
    r"ff\.net\.0\.proj": "ff.w1",
    r"ff\.net\.2": "ff.w2",
}


def original_name(name: str, names: Mapping[str, str] = _TRANSFORMER_NAMES) -> str:
    return reduce(lambda text, pattern: re.sub(pattern, names[pattern], text), names, name)


def in_original_names(tensors: Tensors, heads: int | None, names: Mapping[str, str] = _TRANSFORMER_NAMES) -> Tensors:
    """With q, k and v fused: head by head, or stacked if `heads` is None."""
    original = {}
    for name, values in tensors.items():
        if ".to_q." in name:
            parts = [tensors[name.replace("to_q", f"to_{part}")].unflatten(0, (heads or 1, -1)) for part in "qkv"]
            name, values = name.replace("to_q", "to_qkv"), torch.stack(parts, 1).flatten(0, 2)
        elif ".ff.net.0.proj." in name:
            values = torch.cat(values.chunk(2)[::-1])
        if not re.search(r"\.to_[kv]\.", name):
            original[original_name(name, names)] = values
    return original


def write_fl2va(source: Path, parts: Parts, folder: Path, shard_of: Mapping[str, str] | None = None) -> None:
    """`source` has the configs, in the diffusers layout. `shard_of` is the transformer's tensor index."""
    configs = Configs.of_diffusers(source)
    for part in ("text_encoder", "tokenizer", "processor"):
        copy_small_files(source / part, folder / part)
    write_shards(folder / "text_encoder", parts["text_encoder"], "model.safetensors")

    transformer = in_original_names(parts["transformer"], configs.parts["transformer"]["num_attention_heads"])
    transformer["rope.inv_freq"] = torch.ones(16)
    shifts = {"video": configs.video_shift, "audio": configs.audio_shift}
    small: dict[str, Any] = {
        "model_index.json": {"_minimax_h3": {"partition": "fl2va", "sigma_shift_scales": shifts}},
        "transformer/config.json": {"_class_name": "MiniMaxH3DiTModel"},
        "transformer/model.safetensors.index.json": {
            "weight_map": shard_of or dict.fromkeys(transformer, "a.safetensors")
        },
        "video_vae/config.json": configs.parts["vae"],
        "video_vae/source/config.json": {},
        "audio_vae/config.json": configs.parts["audio_vae"],
    }
    for name, content in small.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    write_shards(folder / "transformer", transformer, "")
    write_safetensors(folder / "video_vae/source/model.safetensors", _original_vae(configs, parts["vae"]))
    write_safetensors(folder / "audio_vae/model.safetensors", parts["audio_vae"], holes=False)


def comfyui_parts(configs: Configs, parts: Parts) -> dict[str, Tensors]:
    """Not quantised, with the video VAE still in its own precision."""
    text_encoder = {
        re.sub(r"^model\.(?=visual)|language_model\.", "", name): values
        for name, values in parts["text_encoder"].items()
        if not re.search(r"lm_head|language_model\.norm", name)
        and not ((layer := re.search(r"\.layers\.(\d+)", name)) and int(layer[1]) >= TEXT_LAYERS)
    }
    audio_vae = {name: values for name, values in parts["audio_vae"].items() if not name.endswith(("_g", "_v"))}
    for name, direction in parts["audio_vae"].items():
        if name.endswith("weight_v"):
            length = torch.linalg.vector_norm(direction, dim=(1, 2), keepdim=True)
            audio_vae[name.removesuffix("_v")] = parts["audio_vae"][name.replace("_v", "_g")] * direction / length
    vaes = {"vae": _original_vae(configs, parts["vae"]), "audio_vae": audio_vae}
    for part, tensors in vaes.items():
        tensors |= {name: torch.tensor(configs.parts[part][name]) for name in ("latents_mean", "latents_std")}
    return {"transformer": in_original_names(parts["transformer"], None), "text_encoder": text_encoder, **vaes}


def write_comfyui(parts: Parts, folder: Path) -> None:
    names = {
        "transformer": "diffusion_models/minimax_h3_fl2va_bf16",
        "text_encoder": "text_encoders/qwen3vl_32b_minimax_h3",
        "vae": "vae/minimax_h3_video_vae",
        "audio_vae": "vae/minimax_h3_audio_vae",
    }
    for part, name in names.items():
        write_safetensors(folder / f"{name}.safetensors", parts[part], holes=part != "audio_vae")


def quantised(tensors: Tensors, layers: str, form: str, group: int = 0) -> Tensors:
    """With the weights of the layers that match a pattern in one of ComfyUI's formats, rotated in groups if asked."""
    result = dict(tensors)
    for layer in (name.removesuffix(".weight") for name in tensors if re.search(rf"({layers})\.weight$", name)):
        weight, options = tensors[f"{layer}.weight"].float(), {"format": form}
        if group:
            four = torch.tensor([[1, 1, 1, -1], [1, 1, -1, 1], [1, -1, 1, 1], [-1, 1, 1, 1]]) / 2
            turn = reduce(torch.kron, [four] * (group.bit_length() // 2)).to(weight.device)
            weight = (weight.unflatten(1, (-1, group)) @ turn).flatten(1)
        stored = {"int8_tensorwise": _int8, "float8_e4m3fn": _fp8, "nvfp4": _nvfp4}[form](weight)
        text = json.dumps(options | ({"convrot": True, "convrot_groupsize": group} if group else {}))
        stored["comfy_quant"] = torch.tensor(list(text.encode()), dtype=torch.uint8)
        result |= {f"{layer}.{name}": values for name, values in stored.items()}
    return result


def copy_small_files(source: Path, folder: Path) -> None:
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"), copy_function=shutil.copyfile)
    folder.chmod(0o755)


def write_shards(folder: Path, tensors: Tensors, only_shard: str, holes: bool = True) -> None:
    """As the folder's tensor index has them, if it has one."""
    index = next(folder.glob("*.index.json"), None)
    shard_of = json.loads(index.read_text())["weight_map"] if index else dict.fromkeys(tensors, only_shard)
    for shard in set(shard_of.values()):
        write_safetensors(folder / shard, {name: tensors[name] for name in shard_of if shard_of[name] == shard}, holes)


def write_safetensors(path: Path, tensors: Tensors, holes: bool = True) -> None:
    bounds = list(accumulate((values.nbytes for values in tensors.values()), initial=0))
    described = {
        name: {"dtype": _DTYPE_NAMES[values.dtype], "shape": values.shape, "data_offsets": span}
        for (name, values), span in zip(tensors.items(), pairwise(bounds), strict=True)
    }
    header = json.dumps(described).encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        start = file.write(len(header).to_bytes(8, "little") + header)
        for (name, values), offset in zip(tensors.items(), bounds, strict=False):
            if values.is_meta and holes and values.numel() >= _LEAST_FOR_A_HOLE:
                continue
            file.seek(start + offset)
            file.write((_made_up(name, values) if values.is_meta else values).flatten().view(torch.uint8).numpy().data)
        file.truncate(start + bounds[-1])


def _made_up(name: str, like: Tensor) -> Tensor:
    values = torch.randn(like.shape, generator=torch.Generator().manual_seed(len(name))) * 0.02
    return (values + 1 if "norm" in name and name.endswith("weight") else values).to(like.dtype)


def _original_vae(configs: Configs, tensors: Tensors) -> Tensors:
    vae = in_original_names(tensors, configs.parts["vae"]["decoder_num_attention_heads"], _VAE_NAMES)
    return vae | {"decoder.mask_token": vae["decoder.register_tokens"][:, :1].contiguous()}


def _int8(weight: Tensor) -> Tensors:
    scale = weight.abs().amax(1, keepdim=True) / 127
    return {"weight": (weight / scale).round().to(torch.int8), "weight_scale": scale}


def _fp8(weight: Tensor) -> Tensors:
    scale = weight.abs().amax() / 448
    return {"weight": (weight / scale).to(torch.float8_e4m3fn), "weight_scale": scale, "input_scale": scale}


def _nvfp4(weight: Tensor) -> Tensors:
    """With a scale on the input too, as AWQ leaves one."""
    (outputs, inputs), device = weight.shape, weight.device
    input_scale = 2 ** (torch.arange(inputs, device=device) % 3 - 1.0)
    blocks = (weight / input_scale).unflatten(1, (-1, 16))
    whole_scale = blocks.abs().amax() / (6 * 448)
    scales = (blocks.abs().amax(2) / 6 / whole_scale).clamp(2**-6, 448).to(torch.float8_e4m3fn)
    sizes = (blocks.abs() / (scales.float() * whole_scale)[..., None]).flatten(1)
    codes = torch.bucketize(sizes, torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5], device=device)) + 8 * (
        weight < 0
    )

    across = -(-inputs // 64)
    row, column = torch.arange(outputs, device=device)[:, None], torch.arange(inputs // 16, device=device)
    places = (row // 128 * across + column // 4) * 512 + row % 32 * 16 + row % 128 // 32 * 4 + column % 4
    stored = torch.zeros(-(-outputs // 128) * across * 512, dtype=torch.uint8, device=device)
    stored[places] = scales.view(torch.uint8)
    return {
        "weight": (codes[:, ::2] * 16 + codes[:, 1::2]).to(torch.uint8),
        "weight_scale": stored.view(-1, across * 4).view(torch.float8_e4m3fn),
        "weight_scale_2": whole_scale,
        "pre_quant_scale": input_scale.bfloat16(),
    }
