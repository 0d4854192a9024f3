"""Whether a transformer's fused q, k and v go head by head or are stacked.

No name or shape in the file shows it, and the wrong order still makes a plausible video, so it is never guessed.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from h3run.errors import InputError
from h3run.loader.digests import sha256_of_files
from h3run.loader.folder import read_json
from h3run.loader.pin import load_pin
from h3run.progress import Progress

QkvOrder = Literal["interleaved", "stacked"]

_COMFYUI_KINDS = ("bf16", "int8_convrot", "pruned_bf16", "pruned_int8_convrot", "pruned_fp8_scaled")
_COMFYUI_NAMES = {f"minimax_h3_fl2va_{kind}.safetensors" for kind in _COMFYUI_KINDS}


def minimax_config_beside(transformer: Path) -> Path | None:
    config = transformer.with_name("config.json")
    return config if config.is_file() and read_json(config).get("_class_name") == "MiniMaxH3DiTModel" else None


def qkv_order(shards: Sequence[Path], in_card: QkvOrder | None, in_config: bool, progress: Progress) -> QkvOrder:
    """`in_config` is whether a config of MiniMax's, whose files are interleaved, comes with them."""
    file = shards[0]
    is_named_stacked = not _COMFYUI_NAMES.isdisjoint({file.name, file.resolve().name})
    if in_card == "stacked" or (is_named_stacked and not in_card and not in_config) or _is_known(file, progress):
        return "stacked"
    if in_card or (in_config and not is_named_stacked):
        return "interleaved"
    why = "it has ComfyUI's name, but MiniMax's config" if in_config else "no config, known hash or file name tells"
    raise InputError(
        f"the order of its q, k and v is not known: {why}, and the wrong order would make a plausible but wrong video. "
        'Say it in the model card, h3run.toml: qkv_order = "interleaved" if it was merged from the shards of FL2VA/, '
        'or qkv_order = "stacked" if it was made for ComfyUI'
    )


def _is_known(file: Path, progress: Progress) -> bool:
    """Whether a file is one of ComfyUI's, renamed. It is hashed only if its size matches one."""
    pin, size = load_pin(), file.stat().st_size
    hashes = [known.sha256 for known in (pin.compact["transformer"], *pin.stacked) if known.size == size]
    return bool(hashes) and sha256_of_files([file], progress)[file] in hashes
