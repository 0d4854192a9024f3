"""An experiment's file: arms that differ in one thing, the seeds, and the criteria."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from h3run.documents import Document, errors_in, parse_toml, read_text, validate
from h3run.errors import InputError
from h3run.experiment.judge import Criteria
from h3run.loader.layouts import COMPACT, MINI
from h3run.loader.lora_choices import LoraChoice, parse_loras
from h3run.resources import shipped_or_own
from h3run.schedule.timeline import LEVELS, Seed

_ACTION_FIELDS = {*LEVELS, "unit", "fps", "gaps", "pooling", "num_frames", "duration"}
# Left out, these change no experiment's hash, and so no folder's name.
_ONLY_IF_GIVEN = Field(exclude_if=lambda value: value is None or value is False)
_THINGS = ("actions", "model", "checkpoint", "loras", "patch", "profile")


class Arm(Document):
    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]*$", max_length=60)]
    note: str = ""
    against: str | None = None
    """The earlier arm that this one copies and is compared with. Default: the first."""
    actions: dict[str, Any] | None = None
    """A timeline's action fields."""
    prompt_suffix: str = ""
    """Actions said in the prompt instead. Goes with `actions`."""
    model: Annotated[str | None, _ONLY_IF_GIVEN] = None
    checkpoint: str | None = None
    loras: Annotated[tuple[str, ...] | None, _ONLY_IF_GIVEN] = None
    patch: str | None = None
    profile: str | None = None
    optional: Annotated[bool, _ONLY_IF_GIVEN] = False
    """Whether it is left out, with a note, where this machine or model cannot run it."""
    paper: tuple[float, ...] = ()
    """The paper's summed horizontal flow for each stretch, to show beside ours."""

    @property
    def changes(self) -> list[str]:
        return [thing for thing in _THINGS if getattr(self, thing) is not None]

    @model_validator(mode="after")
    def _sets_only_actions(self) -> Self:
        if stray := sorted({name.lower() for name in self.actions or {}} - _ACTION_FIELDS):
            raise ValueError(f"actions cannot set {stray[0]!r}; they take {', '.join(sorted(_ACTION_FIELDS))}")
        if self.prompt_suffix and self.actions is None:
            raise ValueError("prompt_suffix goes with actions")
        return self


class Definition(Document):
    title: str
    question: str = ""
    seeds: Annotated[tuple[Seed, ...], Field(min_length=1)] = (0,)
    criteria: Criteria = Criteria()
    arms: Annotated[list[Arm], Field(min_length=1)]

    @model_validator(mode="after")
    def _arms_differ_in_one_thing(self) -> Self:
        first, *others = self.arms
        if first.actions is None or first.against or first.optional:
            raise ValueError(f"the first arm, {first.name}, needs actions, is against no other, and is not optional")
        earlier = [first.name]
        for arm in others:
            if arm.name.lower() in map(str.lower, earlier):
                raise ValueError(f"two arms are named {arm.name}")
            if arm.against not in (None, *earlier):
                raise ValueError(f"the arm {arm.name} is against {arm.against!r}, which is not an earlier arm")
            if len(arm.changes) != 1:
                found = " and ".join(arm.changes) or "nothing"
                raise ValueError(f"the arm {arm.name} must change one of {', '.join(_THINGS)}, but changes {found}")
            earlier.append(arm.name)
        return self


@dataclass(frozen=True)
class Setting:
    """All that an arm runs with."""

    model: str | None
    checkpoint: str | None
    loras: tuple[LoraChoice, ...]
    patch: str
    profile: str
    actions: dict[str, Any] = field(default_factory=dict)
    prompt_suffix: str = ""


def load_definition(name: str | Path) -> tuple[Path, Definition]:
    path = shipped_or_own(name, "configs/experiments", "the experiment")
    with errors_in(path):
        return path, validate(Definition, parse_toml(read_text(path)))


def against(definition: Definition, arm: Arm) -> str | None:
    first = definition.arms[0].name
    return None if arm.name == first else arm.against or first


def settings(definition: Definition, base: Setting, folder: Path) -> dict[str, Setting]:
    """By arm. Files that an arm names are looked for beside the experiment's file, in `folder`."""

    def beside(name: str) -> str:
        is_there = (folder / name).is_file() or (name not in (MINI, COMPACT) and any((folder / name).glob("*/")))
        return str(folder / name) if is_there else name

    resolved: dict[str, Setting] = {}
    for arm in definition.arms:
        changes = {thing: getattr(arm, thing) for thing in arm.changes}
        for thing in changes.keys() & {"model", "checkpoint", "patch"}:
            changes[thing] = beside(changes[thing])
        if arm.loras is not None:
            changes["loras"] = tuple((beside(name), strength) for name, strength in parse_loras(arm.loras))
        if arm.actions is not None:
            changes["prompt_suffix"] = arm.prompt_suffix
        other = against(definition, arm)
        resolved[arm.name] = replace(resolved[other] if other else base, **changes)
        if other and resolved[arm.name] == resolved[other] and not arm.optional:
            raise InputError(
                f"the arm {arm.name} is the same as {other}: a flag or that arm already sets its {arm.changes[0]}"
            )
    return resolved
