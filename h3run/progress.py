"""How long work reports itself, and is stopped."""

import logging
from collections.abc import Callable
from enum import StrEnum
from threading import Event

from h3run.errors import Cancelled


class Stage(StrEnum):
    """The stages of a run, as progress names them."""

    CHECK_KERNELS = "check kernels"
    LOAD_MODEL = "load model"
    LOAD_BLOCKS = "load blocks"
    CHECK_DECODER = "check decoder"
    LOAD_TEXT_ENCODER = "load text encoder"
    ENCODE_TEXT = "encode text"
    MODULATION_TABLES = "modulation tables"
    DENOISE = "denoise"
    DECODE = "decode"
    PASSES = "passes"


Progress = Callable[[str, int, int], None]
"""Called with a stage's name, the units done and the units in all."""

log = logging.getLogger("h3run")
"""For what a user should know of a run that goes on."""


def silent(stage: str, done: int, total: int) -> None:
    """The `Progress` that shows nothing."""


def stop_if(cancel: Event | None) -> None:
    if cancel and cancel.is_set():
        raise Cancelled


def cancellable(progress: Progress, cancel: Event | None) -> Progress:
    """Work stops at its first report after `cancel` is set."""

    def report(stage: str, done: int, total: int) -> None:
        progress(stage, done, total)
        stop_if(cancel)

    return report
