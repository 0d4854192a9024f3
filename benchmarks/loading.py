"""Time reading one component from random shards on disk, through the product's own pipeline.

python benchmarks/loading.py transformer FOLDER   (or text_encoder, or vae)

On a GPU the shards are full-size: FOLDER needs up to 67 GB. They were just written, so this times a warm page cache.
"""

import sys
import tempfile
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

import torch
from safetensors.torch import save_file

from h3run.loader.hardware import choose_hardware
from h3run.loader.profiles import load_profile
from h3run.loader.shards import Shards, TensorSource
from h3run.loader.tensor_cache import TensorCache
from h3run.machine.random_model import random_model
from h3run.progress import silent
from h3run.routing.patch import load_patch
from h3run.runner.job import prepare
from h3run.runner.pipeline import Pipeline
from h3run.runner.stopwatch import Stopwatch
from h3run.schedule.timeline import Defaults

TENSORS_IN_A_SHARD = 48


def write_shards(source: TensorSource, dtype: torch.dtype, device: torch.device, folder: Path) -> Iterator[Path]:
    for number, names in groupby(enumerate(source.shapes), key=lambda item: item[0] // TENSORS_IN_A_SHARD):
        save_file(source.read({name: dtype for _, name in names}, device), path := folder / f"{number}.safetensors")
        yield path


component, place = sys.argv[1:]
profile = load_profile("exact")
hardware = choose_hardware(None, None, profile)
with random_model(full_size=hardware.is_cuda) as (folder, sources), tempfile.TemporaryDirectory(dir=place) as scratch:
    stored_as = torch.float32 if component == "vae" else torch.bfloat16
    paths = list(write_shards(sources[component], stored_as, hardware.device, Path(scratch)))
    sources[component] = Shards(paths)
    pipeline = Pipeline(folder, sources, load_patch().rules, hardware, profile, TensorCache(Path(scratch), None))
    job = prepare(Path(__file__).parent.parent / "examples/preset.json", Defaults(steps=1), num_frames=22)
    watch = Stopwatch(hardware)
    pipeline.denoise(job, 0, job.first_frame, watch, silent)
    print(f"{component}, {sum(path.stat().st_size for path in paths) / 1e9:.3g} GB, on {hardware.name}")
    print(*(f"{stage} {watch.seconds[stage]:.2f} s" for stage in ("load", "encode_text", "modulation")), sep=", ")
    print(f"peak RAM {watch.peak_ram_bytes / 2**30:.1f} GiB")
