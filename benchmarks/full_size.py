"""The full-size model from files on disk to a verified MP4, through the command. It needs 1.5 GB of disk.

    hf download MiniMaxAI/MiniMax-H3 --exclude "*.safetensors" --local-dir configs
    python -m benchmarks.full_size configs [diffusers | FL2VA | compact] [FLAG ...]

On a CPU it makes the smallest video in one step, within 16 GiB of RAM. On a GPU it makes the usual clip in four.
Further flags go to `h3run generate`, such as `--actions` for a timeline of any length.
The weights are mostly holes, so no disk is waited for, and the video is noise.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import h3run
from benchmarks.sparse_model import LAYOUTS, write_model
from h3run.loader.weights import locate
from h3run.model.memory.placement import GIB
from h3run.record.run_files import RunFiles

TIMELINE = Path(__file__).parent.parent / "examples/preset.json"
_ON_A_CPU = ["--device", "cpu", "--width", "32", "--height", "32", "--steps", "1"]


def main(configs: str, layout: str = LAYOUTS[0], *flags: str) -> None:
    if layout not in LAYOUTS:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        model, video = Path(scratch) / "model", Path(scratch) / "video.mp4"
        write_model(Path(configs), model, layout)
        settings, size = {"H3RUN_CACHE": str(Path(scratch) / "cache")}, ["--steps", "4"]
        if not torch.cuda.is_available():
            settings, size = settings | {"H3RUN_RAM_GIB": "16", "OMP_NUM_THREADS": str(os.cpu_count())}, _ON_A_CPU
            size = size if "--actions" in flags else [*size, "--num-frames", "22"]
        command = [sys.executable, "-m", "h3run", "generate", TIMELINE, "--model", model, "--out", video, *size, *flags]
        started = time.perf_counter()
        subprocess.run(list(map(str, command)), env=settings | dict(os.environ), check=True, stdout=subprocess.DEVNULL)
        report(model, video, time.perf_counter() - started)


def report(model: Path, video: Path, wall_seconds: float) -> None:
    record, checks = RunFiles(video).read_record(), h3run.verify(video)
    result, probed = record.result, record.routing[0]
    files = list(locate(model).files.named.values())
    gigabytes = sum(path.stat().st_size for path in files) / 1e9
    print(f"{gigabytes:.1f} GB in {len(files)} files, on {record.build.device_name}")
    print(f"{len(result.passes)} × {probed.rows:,} rows, {probed.blocks} blocks probed; {record.build.placement}")
    print(*(f"{stage} {seconds:.1f} s" for stage, seconds in result.seconds.items()), sep=", ")
    print(f"{wall_seconds:.0f} s in all, with hashing; peak RAM {(result.peak_ram_bytes or 0) / GIB:.1f} GiB")
    print(*(f"{check.name} {check.status}" for check in checks), sep=", ")
    if any(check.status == "fails" for check in checks):
        sys.exit("the video does not verify")


if __name__ == "__main__":
    main(*sys.argv[1:])
