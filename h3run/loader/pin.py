"""The pin: the code, base model, LoRA and patch that make H3-World. Imports no torch."""

from functools import cache

from pydantic import BaseModel

from h3run.resources import read_config


class Repository(BaseModel, frozen=True):
    repo: str
    revision: str = "main"


class HashedFile(Repository, frozen=True):
    file: str
    sha256: str
    size: int | None = None


class Turbo(HashedFile, frozen=True):
    alpha: float
    steps: int


class Pin(BaseModel, frozen=True):
    upstream_commit: str
    diffsynth_commit: str
    patch_sha256: str
    base: Repository
    lora: HashedFile
    turbo: Turbo
    compact: dict[str, HashedFile]
    stacked: tuple[HashedFile, ...] = ()


@cache
def load_pin() -> Pin:
    return Pin.model_validate(read_config("pin"))
