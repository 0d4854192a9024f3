"""The attention patch as data: who may read whom. Imports no torch."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple, Self

from pydantic import model_validator

from h3run.documents import Document, errors_in, parse_toml, read_text, validate
from h3run.resources import shipped_or_own

DEFAULT_PATCH = "single_egress"

Kind = Literal["static", "clause", "video"]
Reach = Literal["all", "own", "none"]


class RowGroup(NamedTuple):
    """Rows that the patch treats alike: a static part, a clause or a video slot."""

    kind: Kind
    slot: int | None = None


class Reaches(Document):
    static: Literal["all", "none"]
    clause: Reach
    video: Reach


class RouteTable(Document):
    static: Reaches
    clause: Reaches
    video: Reaches

    def allows(self, reader: RowGroup, key: RowGroup) -> bool:
        reach = getattr(getattr(self, reader.kind), key.kind)
        return reach == "all" or (reach == "own" and reader.slot == key.slot)

    @model_validator(mode="after")
    def _can_be_computed(self) -> Self:
        if "own" in (self.static.clause, self.static.video):
            raise ValueError('static rows have no slot of their own: use "all" or "none"')
        for kind, reaches in self:
            if all(reach == "none" for _, reach in reaches):
                raise ValueError(f"{kind} rows must be allowed to read something")
        return self


class Rules(Document):
    reads: RouteTable
    refiner: Literal["apart", "together"]
    clause_time: Literal["slot", "text"]


@dataclass(frozen=True)
class Patch:
    name: str
    text: str
    rules: Rules

    @classmethod
    def parse(cls, name: str, text: str) -> Self:
        with errors_in(f"patch {name}"):
            return cls(name, text, validate(Rules, parse_toml(text)))

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.text.encode()).hexdigest()


def load_patch(name: str | Path = DEFAULT_PATCH) -> Patch:
    path = shipped_or_own(name, "patches", "the patch")
    with errors_in(path):
        text = read_text(path).replace("\r\n", "\n")
    return Patch.parse(path.stem, text)
