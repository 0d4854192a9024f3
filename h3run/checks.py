"""One line of what `verify` and `doctor` find."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Check:
    name: str
    status: str
    detail: str
