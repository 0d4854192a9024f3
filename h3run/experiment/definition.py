"""An experiment's file: arms that differ in one thing, the scenes, the seeds, and the criteria."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from h3run.documents import Document, errors_in, parse_toml, read_text, validate
from h3run.errors import InputError
from h3run.loader.lora_choices import LoraChoice, parse_loras
from h3run.loader.model_files import COMPACT, MINI
from h3run.model.profiles import DEFAULT_PROFILE
from h3run.resources import PACKAGE, shipped_or_own
from h3run.routing.patch import DEFAULT_PATCH
from h3run.schedule.timeline import Actions, Cue, Guidance, Prompt, Seed, Side, Steps
from h3run.schedule.wording import GivenWording, Wording
from h3run.verdicts.criteria import Criteria

_ACTION_FIELDS = set(Actions.model_fields)
_THINGS: tuple[str, ...] = ("actions", "cues", "wording", "prompt", "first_frame", "steps", "cfg_scale")
_THINGS += ("model", "checkpoint", "loras", "patch", "profile")
_SHARED_FIELDS = ("steps", "cfg_scale", "width", "height")
_OTHER_NAMES = {"image": "first_frame", "guidance": "cfg_scale", "cfg": "cfg_scale", "lora": "loras", "seed": "seeds"}
_MINI_PICTURE, _MINI_PROMPT = PACKAGE / "server/studio/lights.png", "Coloured lights at night."
_Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]*$", max_length=60)]
_Image = Annotated[str, Field(pattern=r"^[^\x00]+$")]


class Scene(Document):
    OTHER_NAMES = _OTHER_NAMES

    name: _Name | None = None
    prompt: Prompt | None = None
    first_frame: _Image | None = None
    """Relative to the experiment's file."""


class Arm(Document):
    OTHER_NAMES = _OTHER_NAMES

    name: _Name
    note: str = ""
    against: str | None = None
    """The earlier arm that this one copies and is compared with. Default: the first."""
    actions: dict[str, Any] | None = None
    """A timeline's action fields."""
    prompt_suffix: str = ""
    """Actions said in the prompt instead. Goes with `actions`."""
    cues: tuple[Cue, ...] | None = None
    wording: GivenWording | None = None
    prompt: Prompt | None = None
    first_frame: _Image | None = None
    steps: Steps | None = None
    cfg_scale: Guidance | None = None
    model: str | None = None
    checkpoint: str | None = None
    loras: tuple[str, ...] | None = None
    patch: str | None = None
    profile: str | None = None
    optional: bool = False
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
    OTHER_NAMES = _OTHER_NAMES

    title: str
    question: str = ""
    prompt: Prompt | None = None
    first_frame: _Image | None = None
    """These two are for any scene that has none of its own."""
    scenes: Annotated[tuple[Scene, ...], Field(min_length=1)] = (Scene(),)
    steps: Steps | None = None
    cfg_scale: Guidance | None = None
    width: Side | None = None
    height: Side | None = None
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

    @model_validator(mode="after")
    def _scenes_have_their_own_names(self) -> Self:
        names = [name.lower() for name in self.scene_names]
        if len(set(names)) < len(names):
            raise ValueError(f"two scenes are named {max(names, key=names.count)}")
        return self

    @property
    def scene_names(self) -> list[str]:
        """A lone scene needs none."""
        many = len(self.scenes) > 1
        return [scene.name or (f"scene{number}" if many else "") for number, scene in enumerate(self.scenes, 1)]

    def against(self, arm: Arm) -> str | None:
        first = self.arms[0].name
        return None if arm.name == first else arm.against or first


@dataclass(frozen=True)
class Setting:
    """All that an arm runs with in one scene, or what the flags say of that."""

    prompt: str | None = None
    prompt_at: Sequence[str] | None = None
    event_at: Sequence[str] | None = None
    cues: tuple[Cue, ...] | None = None
    wording: Wording | None = None
    first_frame: Path | None = None
    num_frames: int | None = None
    steps: int | None = None
    cfg_scale: float | None = None
    width: int | None = None
    height: int | None = None
    model: str | None = None
    checkpoint: str | None = None
    loras: tuple[LoraChoice, ...] = ()
    patch: str = DEFAULT_PATCH
    profile: str = DEFAULT_PROFILE
    actions: dict[str, Any] | None = None
    prompt_suffix: str = ""

    @property
    def timeline_fields(self) -> dict[str, Any]:
        fields = {name: getattr(self, name) for name in ("first_frame", "num_frames", "cues", *_SHARED_FIELDS)}
        fields |= {"prompt_at": self.prompt_at, "event_at": self.event_at, "wording": self.wording}
        return fields | {"prompt": f"{self.prompt} {self.prompt_suffix}" if self.prompt_suffix else self.prompt}


def load_definition(name: str | Path) -> tuple[Path, Definition]:
    path = shipped_or_own(name, "configs/experiments", "the experiment")
    with errors_in(path):
        return path, validate(Definition, parse_toml(read_text(path)))


def settings(definition: Definition, scene: Scene, flags: Setting, folder: Path) -> dict[str, Setting]:
    """By arm. An arm's own word comes first, then a flag's, the scene's and the file's. The file lies in `folder`."""

    def beside(name: str) -> str:
        is_there = (folder / name).is_file() or (name not in (MINI, COMPACT) and any((folder / name).glob("*/")))
        return str(folder / name) if is_there else name

    def image(name: str | None) -> Path | None:
        return folder / Path(name).expanduser() if name else None

    written = {name: getattr(definition, name) for name in _SHARED_FIELDS}
    written["prompt"] = scene.prompt or definition.prompt
    written["first_frame"] = image(scene.first_frame or definition.first_frame)
    base = replace(flags, **{name: value for name, value in written.items() if getattr(flags, name) is None})
    first = definition.arms[0]
    if (first.model or base.model) == MINI and not (first.first_frame or base.first_frame):
        base = replace(base, first_frame=_MINI_PICTURE, prompt=base.prompt or _MINI_PROMPT)

    resolved: dict[str, Setting] = {}
    for arm in definition.arms:
        changes = {thing: getattr(arm, thing) for thing in arm.changes}
        for thing in changes.keys() & {"model", "checkpoint", "patch"}:
            changes[thing] = beside(changes[thing])
        if arm.first_frame is not None:
            changes["first_frame"] = image(arm.first_frame)
        if arm.loras is not None:
            changes["loras"] = tuple((beside(name), strength) for name, strength in parse_loras(arm.loras))
        if arm.actions is not None:
            changes["prompt_suffix"] = arm.prompt_suffix
        other = definition.against(arm)
        resolved[arm.name] = it = replace(resolved[other] if other else base, **changes)
        if not it.prompt or not it.first_frame:
            raise InputError(
                "an experiment needs your picture and words: give `first_frame` and `prompt`, or write them in its file"
            )
        if other and it == resolved[other] and not arm.optional:
            raise InputError(
                f"the arm {arm.name} is the same as {other}: a flag or that arm already sets its {arm.changes[0]}"
            )
    return resolved
