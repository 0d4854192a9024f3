"""Which weights a run uses, and whether they are the pinned ones."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from h3run.errors import RunError
from h3run.files import json_sha256
from h3run.loader import hub
from h3run.loader.cached import cached_compact, cached_pinned, mismatch, pinned_configs
from h3run.loader.digests import sha256_of_files
from h3run.loader.folder import FL2VA, Configs
from h3run.loader.lora_choices import TURBO, LoraChoice, parse_loras
from h3run.loader.loras import NO_LORA, LoraFile, checkpoint_file, further_lora
from h3run.loader.model_files import COMPACT, MINI, ModelFiles, find_model
from h3run.loader.pin import load_pin
from h3run.progress import Progress


@dataclass(frozen=True)
class Identity:
    """What hashing the weights showed."""

    weights_sha256: str
    files: dict[str, str]
    lora_sha256: str | None
    further_sha256s: list[str]
    pinned: bool | None  # None: the LoRA is the pinned one, but the base model's list of hashes was out of reach


@dataclass(frozen=True)
class Weights:
    model: str | None  # `model` and `checkpoint` are as a record states them; None is the default
    checkpoint: str | None
    files: ModelFiles
    configs: Configs
    lora: Path | None
    further: Sequence[LoraFile]

    def identify(self, progress: Progress, afresh: bool = False) -> Identity:
        """Hash every file. What was asked for as pinned is refused unless it matches the pin."""
        pin, named = load_pin(), self.files.named
        paths = [*named.values(), *filter(None, [self.lora]), *(lora.path for lora in self.further)]
        digests = sha256_of_files(list(dict.fromkeys(paths)), progress, afresh)
        files = {name: digests[path] for name, path in sorted(named.items())}
        lora_sha256 = digests[self.lora] if self.lora else None

        expected = {lora.path: pin.turbo.sha256 for lora in self.further if lora.name == TURBO}
        if self.lora and self.lora.name == pin.lora.file and self.checkpoint is None:
            expected[self.lora] = pin.lora.sha256
        if self.model == COMPACT:
            expected |= {self.files.parts[part][0]: file.sha256 for part, file in pin.compact.items()}
        for path, sha256 in expected.items():
            if digests[path] != sha256:
                raise mismatch(path)
        if self.model is None and (differing := self._differing(files)):
            raise mismatch(named.get(differing[0], Path(differing[0])))

        pinned: bool | None = lora_sha256 == pin.lora.sha256 and not self.further and not self.files.is_comfyui
        if self.model is not None and pinned:
            pinned = None
            with suppress(RunError):
                pinned = not self._differing(files)
        return Identity(json_sha256(files), files, lora_sha256, [digests[lora.path] for lora in self.further], pinned)

    def _differing(self, files: Mapping[str, str]) -> list[str]:
        """The files that differ from the Hub's list: changed, extra, or missing from the tokenizer."""
        fl2va, named = self.files.fl2va, self.files.named
        listing = hub.listing(load_pin().base, fl2va.parent if fl2va else self.files.folder, FL2VA if fl2va else "")
        changed = [name for name in files if name not in listing or not listing[name].matches(named[name], files[name])]
        read_whole = {
            folder for name in files if (folder := PurePosixPath(name).parent).name in ("tokenizer", "processor")
        }
        return changed + [name for name in listing if PurePosixPath(name).parent in read_whole and name not in files]


def locate(
    model: str | Path | None = None, checkpoint: str | Path | None = None, loras: Iterable[LoraChoice] = ()
) -> Weights:
    """Find the files, without reading the weights. Only LoRAs and configs, which are small, are fetched unasked."""
    files = cached_pinned() if model is None else cached_compact() if model == COMPACT else find_model(model)
    if (configs := files.own_configs()) is None:
        files = files.with_configs(folder := pinned_configs())
        configs = Configs.of_diffusers(folder)
    lora = checkpoint_file(files.folder, checkpoint)
    if model is not None:
        model = str(model if model in (MINI, COMPACT) else Path(model).expanduser().absolute())
    return Weights(
        model=model,
        checkpoint=None if checkpoint is None else str(lora or NO_LORA),
        files=files,
        configs=configs,
        lora=lora,
        further=[further_lora(*chosen) for chosen in parse_loras(loras)],
    )
