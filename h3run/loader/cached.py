"""The pinned and the compact model, as they lie in the Hugging Face cache."""

from contextlib import suppress
from pathlib import Path

from h3run.errors import InputError, RunError
from h3run.files import file_sha256
from h3run.loader import hub
from h3run.loader.download import WHOLE_DOWNLOAD_BYTES, compact_files, config_files, download, pinned_listing
from h3run.loader.folder import FL2VA, needed_files
from h3run.loader.model_files import COMPACT, MINI, ModelFiles, of_diffusers_folder, of_fl2va_folder, of_single_files
from h3run.loader.pin import load_pin
from h3run.progress import silent


def cached_pinned() -> ModelFiles:
    """The pinned model's diffusers folders, or else its FL2VA/, which upstream's users have already."""
    folder = hub.snapshot_folder(load_pin().base)
    if not folder.is_dir():
        raise _not_cached("the pinned model")
    if any(folder.glob(f"{FL2VA}/*/*.safetensors")):
        with suppress(InputError, RunError):
            return of_diffusers_folder(folder, _whole(folder, fl2va=False))
        names = [name.removeprefix(f"{FL2VA}/") for name in _whole(folder, fl2va=True)]
        return of_fl2va_folder(folder / FL2VA, names)
    return of_diffusers_folder(folder, _whole(folder, fl2va=False))


def cached_compact() -> ModelFiles:
    files = compact_files()
    for file in files.values():
        if not file.is_here:
            gigabytes = sum(file.listed.size or 0 for file in files.values()) / 1e9
            raise InputError(
                f"the compact model's {file.name} is not whole in the Hugging Face cache. Fetch it with "
                f"`h3run download --model {COMPACT}` ({gigabytes:.0f} GB), or give ComfyUI's models folder as `model`"
            )
    return of_single_files(files["transformer"].path.parents[1], {part: file.path for part, file in files.items()})


def pinned_configs() -> Path:
    """The folder with the pinned model's small files, which are fetched if need be, and checked."""
    download(config_files(), silent)
    return hub.snapshot_folder(load_pin().base)


def mismatch(path: Path) -> RunError:
    return RunError(
        f"{path} does not match its pinned hash: it is damaged or was changed. If it is in the Hugging Face cache, "
        "`h3run download` with the same model and LoRA replaces it"
    )


def _whole(folder: Path, fl2va: bool) -> list[str]:
    """The names of one packaging's files. Raises unless all are cached whole."""

    def all_present(names: list[str]) -> list[str]:
        if missing := [name for name in names if not (folder / name).is_file()]:
            raise _not_cached(f"the pinned model's {missing[0]}")
        return names

    listing = pinned_listing(fl2va)
    for name in all_present([name for name in listing if not name.endswith(".safetensors")]):
        if not listing[name].matches(folder / name, file_sha256(folder / name)):  # configs are read before hashing
            raise mismatch(folder / name)
    names = all_present(needed_files(folder, listing))
    for name in names:
        if (folder / name).stat().st_size != listing[name].size:
            raise mismatch(folder / name)
    return names


def _not_cached(what: str) -> InputError:
    cache = hub.snapshot_folder(load_pin().base).parents[2]
    return InputError(
        f"{what} is not in the Hugging Face cache ({cache}). Fetch it with `h3run download` (up to "
        f"{WHOLE_DOWNLOAD_BYTES / 1e9:.0f} GB), give weights that you have as `model`, or try `model` {MINI}"
    )
