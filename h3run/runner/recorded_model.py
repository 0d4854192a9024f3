"""The model that made a video, as a `Runner`'s options. Its files are found by hash where they have moved."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import chain
from pathlib import Path, PureWindowsPath
from typing import Any

from h3run.errors import H3RunError, InputError
from h3run.loader.digests import sha256_of_files
from h3run.loader.lora_choices import TURBO, LoraChoice, parse_loras
from h3run.loader.loras import NO_LORA
from h3run.loader.model_files import COMPACT, MINI
from h3run.loader.weights import locate
from h3run.progress import Progress, silent
from h3run.record.record import Record
from h3run.routing.patch import Patch

_FOLDERS_ABOVE = 2  # a project may keep its videos and its LoRAs in folders side by side
_LARGEST_LORA_BYTES = 8 * 2**30  # a file that is larger is a model's, and is not hashed on a guess


def recorded_options(record: Record, video: Path, given: Mapping[str, Any], progress: Progress) -> dict[str, Any]:
    """Options that are `given` replace the record's. A file that was changed is left for the hashes to refuse."""
    request, build = record.request, record.build
    found: dict[str, Any] = {"video_shift": request.video_shift, "audio_shift": request.audio_shift}
    found |= {"patch": Patch.parse(request.patch, request.patch_text), "profile": build.profile}
    found |= {"checkpoint": request.checkpoint, **given}
    if "model" not in given:
        found["model"] = _model(record, video, progress)
    if "checkpoint" not in given and request.checkpoint and request.checkpoint != NO_LORA:
        found["checkpoint"] = _lora(request.checkpoint, build.lora_sha256, video, "checkpoint")
    if "loras" in given:
        found["loras"] = [_with_recorded_strength(choice, record) for choice in given["loras"]]
    else:
        recorded = zip(request.loras, build.loras, strict=False)
        found["loras"] = [(_lora(name, lora.sha256, video, "loras"), lora.strength) for name, lora in recorded]
    return found


def _model(record: Record, video: Path, progress: Progress) -> str | None:
    if (name := record.request.model) in (None, MINI, COMPACT):
        return name
    assert name
    places = [place for place in _places(name, video) if place.exists()]
    guesses = [] if places else [place for place in sorted(video.absolute().parent.iterdir()) if place.is_dir()]
    for place in guesses or (places if len(places) > 1 else ()):
        with suppress(H3RunError, OSError):
            if locate(place, NO_LORA).identify(progress).weights_sha256 == record.build.weights_sha256:
                return str(place)
    return _first(places, name, video, "model")


def _lora(name: str, sha256: str | None, video: Path, setting: str) -> str:
    if name == TURBO:
        return name
    places = [place for place in _places(name, video) if place.is_file()]
    beside = (path for path in video.absolute().parent.glob("*.safetensors") if not path.stem.endswith(".latents"))
    for place in chain(places, beside):
        with suppress(OSError):
            if place.stat().st_size <= _LARGEST_LORA_BYTES and _sha256(place) == sha256:
                return str(place)
    return _first(places, name, video, setting)


def _places(recorded: str, video: Path) -> Iterator[Path]:
    """Where it was, and then the ends of that path under the video's folder and those above it."""
    parts, folders = PureWindowsPath(recorded).parts, video.absolute().parents[: _FOLDERS_ABOVE + 1]
    ends = [parts[-length:] for length in range(max(len(parts) - 1, 1), 0, -1)]
    moved = (folder.joinpath(*end) for folder in folders for end in ends)
    return iter(dict.fromkeys([Path(recorded), *moved]))


def _first(places: list[Path], name: str, video: Path, setting: str) -> str:
    if not places:
        raise InputError(f"{video} was made with {name}, which is not there, or near the video. Give it as `{setting}`")
    return str(places[0])


def _with_recorded_strength(choice: LoraChoice, record: Record) -> tuple[str, float]:
    """To name a LoRA's file only says where it is. Its strength stays, unless one is given."""
    [(name, strength)] = parse_loras([choice])
    if name == str(choice):
        sha256 = _sha256(path) if (path := Path(name).expanduser()).is_file() else None
        for recorded_name, lora in zip(record.request.loras, record.build.loras, strict=False):
            if lora.sha256 == sha256 or recorded_name == name == TURBO:
                return name, lora.strength
    return name, strength


def _sha256(path: Path) -> str:
    return sha256_of_files([path], silent)[path]
