"""The attention patch as data: who may read whom. Imports no torch."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import BeforeValidator, Field, StrictInt, model_validator

from h3run.documents import Document, errors_in, parse_toml, read_text, validate
from h3run.errors import InputError
from h3run.resources import shipped_or_own

DEFAULT_PATCH = "single_egress"

Kind = Literal["static", "clause", "video"]


class RowGroup(NamedTuple):
    """Rows that the patch treats alike: a static part, a clause or a video slot."""

    kind: Kind
    slot: int | None = None


class Window(Document):
    """The slots that a row may read, counted from its own. Both ends are included, and one that is None is open."""

    first: StrictInt | None = Field(default=None, alias="from")
    last: StrictInt | None = Field(default=None, alias="to")

    def __contains__(self, offset: int) -> bool:
        return (self.first is None or self.first <= offset) and (self.last is None or offset <= self.last)

    @model_validator(mode="after")
    def _has_a_slot(self) -> Self:
        if self.first is not None and self.first not in self:
            raise ValueError(f"the window from {self.first} to {self.last} has no slot; earlier slots are negative")
        return self


ALL = Window()
_NAMED_REACHES = {"all": ALL, "own": {"from": 0, "to": 0}, "none": None}


def _named_or_window(given: object) -> object:
    if isinstance(given, str) and given in _NAMED_REACHES:
        return _NAMED_REACHES[given]
    if not (isinstance(given, dict) and given):
        raise ValueError(f'should be "all", "own", "none" or a window such as {{from = -1, to = 1}}, not {given!r:.60}')
    return given


Reach = Annotated[Window | None, BeforeValidator(_named_or_window)]


class Reaches(Document):
    static: Reach
    clause: Reach
    video: Reach


class RouteTable(Document):
    static: Reaches
    clause: Reaches
    video: Reaches

    def allows(self, reader: RowGroup, key: RowGroup) -> bool:
        reach = getattr(getattr(self, reader.kind), key.kind)
        return reach is not None and (reader.slot is None or key.slot is None or key.slot - reader.slot in reach)

    def check_without_clauses(self) -> None:
        """As upstream, a pass with no clauses has no mask. That is right only for a table that masks nothing else."""
        if any(reach != ALL for reader in (self.static, self.video) for reach in (reader.static, reader.video)):
            raise InputError(
                "a timeline with no clauses runs with no mask, so the patch's limits on static and video rows would "
                "not apply. Give the timeline actions, or use another `patch`"
            )

    @model_validator(mode="after")
    def _can_be_computed(self) -> Self:
        if {self.static.clause, self.static.video, *(reaches.static for _, reaches in self)} - {ALL, None}:
            raise ValueError('static rows have no slot of their own: use "all" or "none" for them, as reader or key')
        for kind, reaches in self:
            # A window without the row's own slot is empty at the first slot or the last, where softmax would give NaN.
            if not any(reach is not None and 0 in reach for _, reach in reaches):
                raise ValueError(f"{kind} rows must be allowed to read something: static rows, or their own slot")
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
