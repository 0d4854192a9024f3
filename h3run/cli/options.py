"""Flags that several commands share."""

import re
from pathlib import Path
from typing import Annotated, Any

import typer

from h3run import limits
from h3run.errors import InputError


def _flag(name: str, panel: str | None, words: str, metavar: str | None = None) -> Any:
    return typer.Option(name, help=words, rich_help_panel=panel, metavar=metavar, show_default=False)


_TIMELINE, _MODEL, _OUTPUT = "Override the timeline", "Model", "Output"

FirstFrame = Annotated[Path | None, _flag("--first-frame", _TIMELINE, "The image to start from.", "IMAGE")]
Prompt = Annotated[str | None, _flag("--scene-prompt", _TIMELINE, "The scene, in words.")]
Preset = Annotated[str | None, _flag("--action-preset", _TIMELINE, "Replace the actions: see `h3run presets`.", "NAME")]
Actions = Annotated[
    str | None,
    _flag("--actions", _TIMELINE, 'Replace the actions, in seconds: "0-2: forward; 1-3: pan-left fast".', "TEXT"),
]
NumFrames = Annotated[int | None, _flag("--num-frames", _TIMELINE, "One pass of this many frames, 17k+5.")]
Duration = Annotated[float | None, _flag("--duration", _TIMELINE, "Seconds to hold a preset for.")]
Steps = Annotated[int | None, _flag("--steps", _TIMELINE, "Denoising steps. Default: 50.")]
Seed = Annotated[int | None, _flag("--seed", _TIMELINE, "Default: 0.")]
Seeds = Annotated[str | None, _flag("--seeds", _TIMELINE, "One run for each seed, such as 0-3,7.", "LIST")]
CfgScale = Annotated[float | None, _flag("--cfg-scale", _TIMELINE, "Guidance. Default: 1, which is none.")]
Width = Annotated[int | None, _flag("--width", _TIMELINE, "A multiple of 32. Default: 832.")]
Height = Annotated[int | None, _flag("--height", _TIMELINE, "A multiple of 32. Default: 480.")]

Model = Annotated[
    str | None,
    _flag("--model", _MODEL, "compact, mini, a folder of weights or a .toml card. Default: the pinned model.", "NAME"),
]
Checkpoint = Annotated[
    str | None,
    _flag("--checkpoint", _MODEL, "The LoRA, or none. Default: the model folder's, else the pinned one.", "FILE"),
]
Loras = Annotated[
    list[str] | None,
    _flag(
        "--lora",
        _MODEL,
        "A further LoRA; may be repeated. turbo takes 8 steps, but nobody has measured it with H3-World.",
        "FILE[:STRENGTH]",
    ),
]
VideoShift = Annotated[float | None, _flag("--video-shift", _MODEL, "For a LoRA that needs another. Default: 12.")]
AudioShift = Annotated[float | None, _flag("--audio-shift", _MODEL, "The same for sound. Default: 3.")]
Patch = Annotated[str, _flag("--patch", _MODEL, "single_egress (default), unrouted, or a file.", "NAME")]
Device = Annotated[str | None, _flag("--device", _MODEL, "cpu, cuda or cuda:N. Default: CUDA if there is one.")]
Precision = Annotated[str | None, _flag("--precision", _MODEL, "bf16 or fp32. Default: bf16 on CUDA, else fp32.")]
Profile = Annotated[str, _flag("--profile", _MODEL, "exact (default), or the approximate fp8, int8 or fast.", "NAME")]
ResidentBlocks = Annotated[
    int | None,
    _flag("--resident-blocks", _MODEL, "Keep this many blocks on the GPU, and stream the rest. Default: all that fit."),
]

Out = Annotated[Path | None, _flag("--out", _OUTPUT, "An .mp4 path, or a folder.")]
Overwrite = Annotated[bool, _flag("--overwrite", _OUTPUT, "Replace existing videos.")]
SaveLatents = Annotated[bool, _flag("--save-latents", _OUTPUT, "Also write NAME.latents.safetensors.")]
EmbedRecord = Annotated[
    bool, _flag("--embed-record", _OUTPUT, "Put the record in the MP4 too, with your prompt but no paths.")
]
Overlay = Annotated[bool, _flag("--overlay", _OUTPUT, "Also write NAME.overlay.mp4, with the keys drawn on.")]
Json = Annotated[bool, _flag("--json", None, "Print the result as JSON.")]
Strict = Annotated[bool, _flag("--strict", None, "Refuse a timeline whose keys are cancelled, merged or dropped.")]


def parse_numbers(written: str, flag: str) -> list[int]:
    """`0-3,7` is 0, 1, 2, 3 and 7."""
    numbers: list[int] = []
    for part in written.split(","):
        match = re.fullmatch(r"\s*([0-9]{1,20})\s*(?:[-–]\s*([0-9]{1,20})\s*)?", part)
        if not match or (last := int(match[2] or match[1])) < (first := int(match[1])):
            raise InputError(f"{flag}: {part!r} is not a number or a rising range; write a list such as 0-3,7")
        if len(numbers) + last - first >= limits.SEEDS:
            raise InputError(f"{flag} is limited to {limits.SEEDS:,} values")
        numbers += range(first, last + 1)
    return list(dict.fromkeys(numbers))


def chosen_seeds(seed: int | None, seeds: str | None) -> list[int]:
    """Empty if neither flag is given."""
    if seed is not None and seeds is not None:
        raise InputError("give --seed or --seeds, not both")
    return parse_numbers(seeds, "--seeds") if seeds is not None else [] if seed is None else [seed]
