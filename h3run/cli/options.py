"""Flags that several commands share."""

import functools
import inspect
import re
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, is_dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from h3run import limits
from h3run.errors import InputError

if TYPE_CHECKING:
    from h3run.outputs.destination import Saving


def _flag(name: str, panel: str | None, words: str, metavar: str | None = None) -> Any:
    return typer.Option(name, help=words, rich_help_panel=panel, metavar=metavar, show_default=False)


_TIMELINE, _MODEL, _OUTPUT = "Override the timeline", "Model", "Output"

FirstFrame = Annotated[Path | None, _flag("--first-frame", _TIMELINE, "The image to start from.", "IMAGE")]
LastFrame = Annotated[Path | None, _flag("--last-frame", _TIMELINE, "An image to end on.", "IMAGE")]
Prompt = Annotated[str | None, _flag("--scene-prompt", _TIMELINE, "The scene, in words.")]
PromptAt = Annotated[
    list[str] | None, _flag("--prompt-at", _TIMELINE, 'Another prompt from a time on: "8: It rains."', "TIME:TEXT")
]
EventAt = Annotated[
    list[str] | None,
    _flag("--event-at", _TIMELINE, 'Add to the prompt for one pass: "12: A door slams."', "TIME:TEXT"),
]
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
Patch = Annotated[str | None, _flag("--patch", _MODEL, "single_egress (default), unrouted, or a file.", "NAME")]
Device = Annotated[str | None, _flag("--device", _MODEL, "cpu, cuda or cuda:N. Default: CUDA if there is one.")]
Precision = Annotated[str | None, _flag("--precision", _MODEL, "bf16 or fp32. Default: bf16 on CUDA, else fp32.")]
Profile = Annotated[
    str | None, _flag("--profile", _MODEL, "exact (default), or the approximate fp8, int8 or fast.", "NAME")
]
ResidentBlocks = Annotated[
    int | None,
    _flag("--resident-blocks", _MODEL, "Keep this many blocks on the GPU, and stream the rest. Default: all that fit."),
]
Gpus = Annotated[int | None, _flag("--gpus", _MODEL, "Split each run over this many cards, or CPU processes.", "N")]

Out = Annotated[Path | None, _flag("--out", _OUTPUT, "An .mp4 path, or a folder.")]
Shard = Annotated[str | None, _flag("--shard", _OUTPUT, "Make one of N disjoint shares, counted from 0.", "I/N")]
Overwrite = Annotated[bool, _flag("--overwrite", _OUTPUT, "Replace an existing video. In a batch: those that differ.")]
SaveLatents = Annotated[bool, _flag("--save-latents", _OUTPUT, "Also write NAME.latents.safetensors.")]
EmbedRecord = Annotated[
    bool, _flag("--embed-record", _OUTPUT, "Put the record in the MP4 too, with your prompt but no paths.")
]
Overlay = Annotated[bool, _flag("--overlay", _OUTPUT, "Also write NAME.overlay.mp4, with the keys drawn on.")]
NoReuse = Annotated[bool, _flag("--no-reuse", _OUTPUT, "Make every pass afresh, and leave the cache of passes alone.")]
AllowDifferentWeights = Annotated[
    bool, _flag("--allow-different-weights", _MODEL, "Run even if the model or a LoRA is not the recorded one.")
]
Attempts = Annotated[
    int, _flag("--attempts", None, "Judge each pass, and make it up to N times until it follows its keys.", "N")
]
DryRun = Annotated[
    bool, _flag("--dry-run", None, "Check every run, make nothing, and say how many passes and how much disk it takes.")
]
Json = Annotated[bool, _flag("--json", None, "Print the result as JSON.")]
Strict = Annotated[bool, _flag("--strict", None, "Refuse a timeline whose keys are cancelled, merged or dropped.")]


@dataclass(frozen=True)
class ModelFlags:
    model: Model = None
    checkpoint: Checkpoint = None
    loras: Loras = None
    video_shift: VideoShift = None
    audio_shift: AudioShift = None
    patch: Patch = None
    device: Device = None
    precision: Precision = None
    profile: Profile = None
    resident_blocks: ResidentBlocks = None

    def given(self) -> dict[str, Any]:
        """As options of a `Runner`."""
        return {name: value for name, value in asdict(self).items() if value is not None}


@dataclass(frozen=True)
class SavingFlags:
    overwrite: Overwrite = False
    save_latents: SaveLatents = False
    embed_record: EmbedRecord = False
    overlay: Overlay = False
    no_reuse: NoReuse = False

    def saving(self) -> "Saving":
        from h3run.outputs.destination import Saving

        return Saving(self.overwrite, self.save_latents, self.embed_record, self.overlay, not self.no_reuse)


@dataclass(frozen=True)
class ShotFlags:
    """The timeline's fields besides its actions, its image and its seed."""

    prompt: Prompt = None
    prompt_at: PromptAt = None
    event_at: EventAt = None
    num_frames: NumFrames = None
    steps: Steps = None
    cfg_scale: CfgScale = None
    width: Width = None
    height: Height = None


@dataclass(frozen=True)
class ActionFlags:
    preset: Preset = None
    actions: Actions = None
    duration: Duration = None


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """typer takes only flat parameters. A parameter whose type is a dataclass of flags stands for all of those."""
    parameters = inspect.signature(command).parameters
    groups: dict[str, Any] = {name: it.annotation for name, it in parameters.items() if is_dataclass(it.annotation)}
    members = {name: inspect.signature(group).parameters for name, group in groups.items()}

    @functools.wraps(command)
    def flat(**given: Any) -> None:
        grouped = {name: group(**{flag: given.pop(flag) for flag in members[name]}) for name, group in groups.items()}
        command(**given, **grouped)

    flags = [flag for name, it in parameters.items() for flag in members.get(name, {name: it}).values()]
    flat.__signature__ = inspect.Signature([flag.replace(kind=flag.KEYWORD_ONLY) for flag in flags])  # type: ignore[attr-defined]
    flat.__annotations__ = {flag.name: flag.annotation for flag in flags}
    return flat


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


def listed_seeds(seed: int | None, seeds: str | None) -> list[int]:
    """Those of --seeds, which each add their number to a video's name."""
    if seed is not None and seeds is not None:
        raise InputError("give --seed or --seeds, not both")
    return [] if seeds is None else parse_numbers(seeds, "--seeds")


def each_seed(listed: Sequence[int]) -> Sequence[int | None]:
    """None is the timeline's own."""
    return [*listed] if listed else [None]


def parse_shard(written: str | None) -> tuple[int, int]:
    """Which share, and of how many."""
    match = re.fullmatch(r"\s*([0-9]{1,9})\s*/\s*([0-9]{1,9})\s*", "0/1" if written is None else written)
    if not match or int(match[1]) >= int(match[2]):
        raise InputError(f"--shard {written!r:.60} is not a share such as 3/8. Eight shares count from 0/8 to 7/8")
    return int(match[1]), int(match[2])
