"""Loading full-size transformer blocks from each layout, against reading the same bytes to the device.

    python -m benchmarks.loading FOLDER [BLOCKS]

FOLDER is on the disk to be measured, and needs 0.8 GB for each block. Linux only.
"""

import os
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from benchmarks import layouts
from h3run.files import scratch_folder
from h3run.machine.random_model import random_configs, random_weights
from h3run.model.blueprint import Blueprint
from h3run.model.hardware import choose_hardware
from h3run.model.kernels import Kernels
from h3run.model.profiles import load_profile
from h3run.model.transformer import Transformer
from h3run.model.weights import renaming
from h3run.model.weights.comfy_quant import QuantizedShards
from h3run.model.weights.lora import Loras
from h3run.model.weights.shards import Shards
from h3run.progress import silent
from h3run.routing.patch import load_patch

_REPEATS = 3


def main(place: str, blocks: str = "6", full_size: bool = True) -> None:
    profile, configs = load_profile("exact"), random_configs(full_size)
    hardware = choose_hardware(None, "bf16", profile)
    config = {name: it for name, it in Blueprint(configs).transformer.config.items() if not name.startswith("_")}
    config["num_layers"] = int(blocks)
    configs = replace(configs, parts={**configs.parts, "transformer": config})
    sources, lora_sources = random_weights(configs)
    stock = {
        name: torch.empty(shape, dtype=torch.bfloat16, device="meta")
        for name, shape in sources["transformer"].shapes.items()
        if name.startswith("transformer_blocks") and "adaln" not in name
    }
    stacked = layouts.in_original_names(stock, None)
    stored = {
        "diffusers": stock,
        "FL2VA": layouts.in_original_names(stock, config["num_attention_heads"]),
        "ComfyUI, bf16": stacked,
        "ComfyUI, INT8": layouts.quantised(stacked, r"_proj|fc\d", "int8_tensorwise", 256 if full_size else 16),
    }

    def load(path: Path, layout: str) -> float:
        source = QuantizedShards(Shards([path]))
        renamed = renaming.Renamed(source, renaming.transformer_rule(config, is_interleaved=layout == "FL2VA"))
        module, kernels = Blueprint(configs).transformer, Kernels(hardware, profile, load_patch().rules, 128)
        loras = Loras(lora_sources, module)
        transformer = Transformer(
            module, source if layout == "diffusers" else renamed, loras, hardware, profile, kernels
        )
        return timed(lambda: transformer.blocks.place((), (), silent))

    def read(path: Path) -> None:
        content = torch.empty(path.stat().st_size, dtype=torch.uint8)
        with path.open("rb") as file:
            file.readinto(content.numpy().data)
        content.to(hardware.device)

    def timed(work: Callable[[], None]) -> float:
        started = time.perf_counter()
        work()
        hardware.synchronize()
        return time.perf_counter() - started

    print(f"{blocks} blocks with a LoRA, to {hardware.name}; the median of {_REPEATS}")
    for layout, tensors in stored.items():
        with scratch_folder(Path(place)) as folder, hardware.running():
            filled = {name: torch.ones_like(it, device="cpu") if it.is_meta else it for name, it in tensors.items()}
            layouts.write_safetensors(path := folder / "blocks.safetensors", filled)
            filled.clear()
            for cache, prepare in (("from the disk", _forget), ("from the page cache", lambda _: None)):
                reading, loading = [], []
                for _ in range(_REPEATS):
                    prepare(path)
                    reading.append(timed(partial(read, path)))
                    prepare(path)
                    loading.append(load(path, layout))
                ours, plain = statistics.median(loading), statistics.median(reading)
                size = f"{path.stat().st_size / 1e9:.1f} GB"
                print(
                    f"{layout}, {size} {cache}: read {plain:.2f} s, loaded {ours:.2f} s, {ours / plain:.2f}×",
                    flush=True,
                )


def _forget(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


if __name__ == "__main__":
    main(*sys.argv[1:3])  # type: ignore[arg-type]
