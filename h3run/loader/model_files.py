"""From a folder or a model card to its files, in any packaging. Nothing here asks the Hub."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from h3run.documents import Document, errors_in, parse_toml, read_text, validate
from h3run.errors import InputError
from h3run.loader import comfyui
from h3run.loader.folder import (
    CONFIG_FILES,
    FL2VA,
    FL2VA_FOLDERS,
    FL2VA_INDEX,
    FL2VA_PARTS,
    WEIGHTED,
    Configs,
    is_config,
    is_gguf,
    is_model_file,
    needed_files,
    read_json,
)
from h3run.loader.qkv_order import QkvOrder, minimax_config_beside
from h3run.resources import PACKAGE
from h3run.schedule.timeline import Defaults

MINI, COMPACT = "mini", "compact"
CARD_FILE = "h3run.toml"

# From upstream's checkout, where its README has FL2VA/ put.
_UPSTREAMS_WAY = ("DiffSynth-Studio-h3-v2", "models", "MiniMax", "MiniMax-H3")
_OTHER_MODEL = "{} is Ref2VA, another model with the same names and sizes. H3-World was trained on FL2VA"


class Card(Document):
    """What a model says of itself. Paths are relative to the card."""

    notice: str | None = None
    """Shown with every run, and kept in its record."""
    defaults: Defaults = Defaults()
    transformer: Path | None = None
    text_encoder: Path | None = None
    vae: Path | None = None
    audio_vae: Path | None = None
    configs: Path | None = None
    """A diffusers model folder, whose small files are used in place of the real model's."""
    qkv_order: QkvOrder | None = None
    """The rows of a transformer's fused q, k and v: head by head as in FL2VA/, or stacked as in ComfyUI's files."""


@dataclass(frozen=True)
class ModelFiles:
    folder: Path  # where a LoRA of its own would be
    parts: Mapping[str, list[Path]]
    named: Mapping[str, Path]  # all that is read, by its name in MiniMax's repository where it has one
    configs_folder: Path | None  # a diffusers model folder. None: FL2VA's own configs, or else the pinned ones
    fl2va: Path | None = None
    is_comfyui: bool = False
    card: Card = field(default_factory=Card)

    @property
    def has_minimax_config(self) -> bool:
        """Whether MiniMax's own config comes with the transformer."""
        return bool(self.fl2va or minimax_config_beside(self.parts["transformer"][0]))

    def own_configs(self) -> Configs | None:
        if self.configs_folder:
            return Configs.of_diffusers(self.configs_folder)
        return Configs.of_fl2va(self.fl2va) if self.fl2va else None

    def with_configs(self, folder: Path) -> "ModelFiles":
        if missing := _missing_configs(folder):
            raise InputError(f"the configs, {folder}, are not a diffusers model folder: they lack {', '.join(missing)}")
        named = {name: path for name, path in self.named.items() if not is_config(name)}
        named |= {name: folder / name for name in filter(is_config, _names_in(folder, CONFIG_FILES))}
        return replace(self, named=named, configs_folder=folder)

    def with_card(self, card: Card) -> "ModelFiles":
        """The same bytes in another order of q, k and v are another model, so the names in its identity differ."""
        files, usual_order = replace(self, card=card), "interleaved" if self.has_minimax_config else "stacked"
        if card.qkv_order not in (None, usual_order):
            marks = dict.fromkeys(self.parts["transformer"], f" ({card.qkv_order})")
            files = replace(files, named={name + marks.get(path, ""): path for name, path in self.named.items()})
        return files.with_configs(card.configs) if card.configs else files


def find_model(model: str | Path) -> ModelFiles:
    place = PACKAGE / MINI if model == MINI else Path(model).expanduser().absolute()
    is_card = place.is_file() and place.suffix.lower() == ".toml"
    if not (is_card or place.is_dir()):
        _refuse_gguf(place)
        raise InputError(
            f"the model {str(model)!r} is not a folder or a .toml card. Give one of those, {COMPACT!r} or {MINI!r}, "
            "or leave it out for the pinned model"
        )
    folder = place.parent if is_card else place
    fl2va = _fl2va_in(folder)
    cards = [place] if is_card else [where / CARD_FILE for where in (folder, fl2va) if where]
    card = next((_read_card(path) for path in cards if path.exists()), Card())

    if any(getattr(card, part) for part in WEIGHTED):
        files = _single_files(folder, card)
    elif not _missing_configs(folder) and not (fl2va and not any(folder.glob("transformer/*.safetensors"))):
        files = of_diffusers_folder(folder, _names_in(folder, CONFIG_FILES))
    elif fl2va:
        files = replace(of_fl2va_folder(fl2va, [FL2VA_INDEX, *_names_in(fl2va, FL2VA_FOLDERS)]), folder=folder)
    elif (folder / comfyui.EXTRA_PATHS_FILE).is_file() or any(comfyui.candidates(folder, part) for part in WEIGHTED):
        files = _single_files(folder, card)
    elif (folder / "Ref2VA").is_dir():
        raise InputError(_OTHER_MODEL.format(folder / "Ref2VA"))
    else:
        raise InputError(
            f"{folder} has no FL2VA/, none of ComfyUI's MiniMax-H3 files, and is not a diffusers model folder: "
            f"it lacks {', '.join(_missing_configs(folder))}"
        )
    return files.with_card(card)


def of_diffusers_folder(folder: Path, names: list[str]) -> ModelFiles:
    named = _present(folder, list(filter(is_model_file, names)))
    return ModelFiles(folder, {part: _shards(folder / part, named) for part in WEIGHTED}, named, folder)


def of_fl2va_folder(folder: Path, names: list[str]) -> ModelFiles:
    _refuse_ref2va(folder)
    found = _present(folder, [name for name in names if is_model_file(f"{FL2VA}/{name}")])
    parts = {part: _shards(folder / place, found) for part, place in FL2VA_PARTS.items()}
    named = {f"{FL2VA}/{name}": path for name, path in found.items()}
    return ModelFiles(folder, parts, named, None, fl2va=folder)


def of_single_files(folder: Path, chosen: Mapping[str, Path]) -> ModelFiles:
    """A part may also be a folder of shards, as diffusers and FL2VA/ have them."""
    parts = {}
    named: dict[str, Path] = {}
    for part, path in chosen.items():
        if not path.exists():
            raise InputError(f"the {part}, {path}, does not exist")
        if path.is_dir():
            found = _present(path, [file.name for file in (*path.glob("*.safetensors"), *path.glob("*.index.json"))])
            parts[part] = _shards(path, found)
            named |= {f"{part}/{name}": file for name, file in found.items()}
        else:
            _refuse_gguf(path)
            parts[part], named[f"{part}.safetensors"] = [path], path

    transformer = parts["transformer"][0]
    if "ref2va" in transformer.name.lower():
        raise InputError(_OTHER_MODEL.format(transformer))
    _refuse_ref2va(transformer.parent.parent)
    if config := minimax_config_beside(transformer):
        named[f"{FL2VA}/transformer/config.json"] = config
    is_comfyui = any(path.is_file() for path in chosen.values())
    return ModelFiles(folder, parts, named, None, is_comfyui=is_comfyui)


def _read_card(path: Path) -> Card:
    with errors_in(path):
        card = validate(Card, parse_toml(read_text(path)))
    return card.model_copy(update={name: path.parent / it.expanduser() for name, it in card if isinstance(it, Path)})


def _single_files(folder: Path, card: Card) -> ModelFiles:
    """The parts that the card names, and the rest from where ComfyUI keeps them."""
    candidates = {
        part: [named] if (named := getattr(card, part)) else comfyui.candidates(folder, part) for part in WEIGHTED
    }
    if missing := [part for part, paths in candidates.items() if not paths]:
        raise InputError(
            f"found no {missing[0]} for MiniMax-H3 {comfyui.where_it_looked(folder, missing[0])}. "
            "If it is elsewhere or renamed, name it in a model card"
        )
    if any(len(paths) > 1 for paths in candidates.values()):
        lines = [
            f"{'# ' if index else ''}{part} = {json.dumps(path.as_posix(), ensure_ascii=False)}"
            for part, paths in candidates.items()
            for index, path in enumerate(paths)
        ]
        advice = (
            "has several files for one part. Save this card as a .toml file, choose in it, and give that as `model`:"
        )
        raise InputError("\n".join([f"{folder} {advice}", "", *lines]))
    return of_single_files(folder, {part: paths[0] for part, paths in candidates.items()})


def _fl2va_in(folder: Path) -> Path | None:
    below = [folder.joinpath(*_UPSTREAMS_WAY[start:], FL2VA) for start in range(len(_UPSTREAMS_WAY) + 1)]
    is_one_itself = (folder / "video_vae").is_dir() or folder.name in (FL2VA, "Ref2VA")
    return folder if is_one_itself else next(filter(Path.is_dir, below), None)


def _refuse_ref2va(folder: Path) -> None:
    index = read_json(folder / FL2VA_INDEX) if (folder / FL2VA_INDEX).is_file() else {}
    if folder.name == "Ref2VA" or index.get("_minimax_h3", {}).get("partition", "fl2va") != "fl2va":
        raise InputError(_OTHER_MODEL.format(folder))


def _refuse_gguf(path: Path) -> None:
    if is_gguf(path):
        raise InputError(
            f"{path} is a GGUF file, which h3run does not read. Use ComfyUI's .safetensors files, or `model` "
            f"{COMPACT}: the 8-bit and 4-bit ones among those, which `h3run download --model {COMPACT}` fetches"
        )


def _missing_configs(folder: Path) -> list[str]:
    return [f"{part}/{name}" for part, name in CONFIG_FILES.items() if not (folder / part / name).is_file()]


def _names_in(folder: Path, places: Iterable[str]) -> list[str]:
    return [f"{place}/{path.name}" for place in places for path in (folder / place).glob("*")]


def _present(folder: Path, names: list[str]) -> dict[str, Path]:
    found = {name: folder / name for name in needed_files(folder, names)}
    if missing := [path for path in found.values() if not path.is_file()]:
        raise InputError(f"{missing[0]} is missing")
    return found


def _shards(folder: Path, found: Mapping[str, Path]) -> list[Path]:
    if not (shards := [path for path in found.values() if path.parent == folder and path.suffix == ".safetensors"]):
        raise InputError(f"{folder} has no safetensors files, and h3run loads no other kind")
    return shards
