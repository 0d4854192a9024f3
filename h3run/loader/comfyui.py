"""Where ComfyUI keeps MiniMax-H3's files: its own folders, what they link to, and extra_model_paths.yaml."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from h3run.documents import errors_in, read_text
from h3run.errors import InputError

EXTRA_PATHS_FILE = "extra_model_paths.yaml"


class _Part(NamedTuple):
    folders: tuple[str, ...]  # these are also the part's keys in extra_model_paths.yaml
    name: str  # a pattern for its files' names
    not_meant: str  # a pattern for Ref2VA, and for other parts that share its folder


_PARTS = {
    "transformer": _Part(("diffusion_models", "unet"), r"minimax.?h3", r"ref2va|qwen|vae"),
    "text_encoder": _Part(("text_encoders", "clip"), r"minimax.?h3", r"2va|vae"),
    "vae": _Part(("vae",), r"minimax.?h3.*video", r"2va"),
    "audio_vae": _Part(("vae",), r"minimax.?h3.*audio", r"2va"),
}


def candidates(folder: Path, part: str) -> list[Path]:
    """A part's usable files. With none, one unusable match, such as a GGUF file, so that the error can name it."""
    unusable = []
    for places_of in (_own_places, _extra_places):
        found = sorted(path for place in places_of(folder, part) for path in _files_of(part, place))
        if usable := [path for path in found if _is_usable(path, part)]:
            return _each_once(usable)
        unusable += found
    return unusable[:1]


def where_it_looked(folder: Path, part: str) -> str:
    extra = "".join(f", nor in {place}" for place in _extra_places(folder, part))
    named_by = f", which {EXTRA_PATHS_FILE} names" if extra else ""
    return f"in {folder}, where ComfyUI has it in {_PARTS[part].folders[0]}/{extra}{named_by}"


def _own_places(folder: Path, part: str) -> list[Path]:
    return [root / place for root in (folder, folder / "models") for place in _PARTS[part].folders]


def _extra_places(folder: Path, part: str) -> list[Path]:
    file = (folder.parent if folder.name == "models" else folder) / EXTRA_PATHS_FILE
    if not file.is_file():
        return []
    places = []
    with errors_in(file):
        for section in _sections(file):
            base = file.parent / _path(section.get("base_path") or "")
            for listed in (section.get(key) or "" for key in _PARTS[part].folders):
                lines = listed if isinstance(listed, list) else str(listed).splitlines()
                places += [base / _path(line) for line in lines if str(line).strip()]
    return places


def _sections(file: Path) -> list[dict[str, Any]]:
    import yaml  # type: ignore[import-untyped]  # here, so that planning starts quickly

    try:
        sections = yaml.safe_load(read_text(file, errors="replace")) or {}
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"not valid YAML: {error}") from None
    if not isinstance(sections, dict) or not all(isinstance(it, dict | None) for it in sections.values()):
        raise InputError("its paths must be indented under a name of your choice, such as 'comfyui:'")
    return list(filter(None, sections.values()))


def _path(written: object) -> str:
    text = str(written).strip().replace("\\", "/")
    return os.path.expandvars(os.path.expanduser(text))  # noqa: PTH111 (pathlib's raises for an unknown user)


def _files_of(part: str, place: Path) -> Iterator[Path]:
    for path in _walk(place, above={_real(it) for it in place.parents} - {_real(place)}, seen=set()):
        if path.suffix in (".safetensors", ".gguf") and re.search(_PARTS[part].name, path.name.lower()):
            yield path


def _walk(folder: Path, above: set[Path], seen: set[Path]) -> Iterator[Path]:
    """The files below a folder. Links are followed, but not upwards, which could lead to the whole disk."""
    if (real := _real(folder)) in above or real in seen:
        return
    seen.add(real)
    _, below, names = next(os.walk(folder), ("", [], []))
    yield from (folder / name for name in names if not name.startswith("."))
    for name in sorted(below):
        yield from _walk(folder / name, above | set(real.parents), seen)


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # Path.resolve raises for a link to itself


def _is_usable(path: Path, part: str) -> bool:
    return path.suffix == ".safetensors" and path.is_file() and not re.search(_PARTS[part].not_meant, path.name.lower())


def _each_once(paths: Iterable[Path]) -> list[Path]:
    distinct: list[Path] = []
    for path in paths:
        if not any(map(path.samefile, distinct)):
            distinct.append(path)
    return distinct
