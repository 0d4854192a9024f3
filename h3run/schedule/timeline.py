"""The timeline format."""

import base64
import re
from itertools import compress
from operator import ne
from os import PathLike
from pathlib import Path
from types import MappingProxyType
from typing import Annotated, Any, Literal, Protocol, Self, get_args

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer, PlainValidator, model_validator

from h3run import limits
from h3run.documents import Described, Document
from h3run.schedule import grid
from h3run.schedule.keys import KEYS, PRESETS, format_keys, parse_keys, preset_hint, preset_name
from h3run.schedule.wording import GivenWording

Level = Literal["preset", "segments", "frames", "slots", "clauses"]
Unit = Literal["seconds", "frames", "slots"]
Pooling = Literal["snap", "max"]
LEVELS: tuple[Level, ...] = get_args(Level)
IMAGES = ("first_frame", "last_frame")
DATA_URL = re.compile(r"(?i)data:[^,]{0,200};base64,")


def _as_lists(given: Any) -> Any:
    return given.tolist() if hasattr(given, "tolist") else given


def _canonical_keys(written: Any) -> str:
    written = _as_lists(written)
    if isinstance(written, list | tuple) and len(written) == len(KEYS) and all(it in (0, 1) for it in written):
        written = list(compress(KEYS, written))
    parts = written if isinstance(written, list | tuple) else [written]
    if not all(isinstance(part, str) for part in parts):
        raise ValueError(
            f'a key state is text such as "W+J", a list such as ["W", "J"], or nine booleans, not {written!r:.60}'
        )
    return format_keys(frozenset().union(*map(parse_keys, parts)))


def _canonical_preset(written: str) -> str:
    if name := preset_name(written):
        return name
    raise ValueError(f"unknown preset {written!r:.60}{preset_hint(written)} The presets are {', '.join(PRESETS)}")


def _not_a_truth_value(written: Any) -> Any:
    if isinstance(written, bool):
        raise ValueError(f"should be a number, not {str(written).lower()}")
    return written


def _not_too_many_changes(frames: Any) -> Any:
    """Before the entries are read one by one, which for millions would take minutes."""
    frames = list(map(_as_lists, frames)) if isinstance(frames, list) else _as_lists(frames)
    if isinstance(frames, list) and (changes := sum(map(ne, frames, frames[1:]))) > limits.KEY_CHANGES:
        raise ValueError(f"the keys change {changes:,} times, and the limit is {limits.KEY_CHANGES:,}")
    return frames


def _valid_pass_length(frames: int) -> int:
    if frames > limits.PASS_FRAMES:
        raise ValueError(
            f"one pass is limited to {limits.PASS_FRAMES} frames, not {frames}. "
            "Leave num_frames out, and a long timeline is chained from 124-frame passes"
        )
    if (valid := grid.valid_frame_counts(frames)) != [frames]:
        raise ValueError(f"a pass has 17k+5 frames, not {frames}; the nearest valid length is {grid.either(valid)}")
    return frames


def _whole_rows(pixels: int) -> int:
    if spare := pixels % grid.ROW_PIXELS:
        valid = [side for side in (pixels - spare, pixels - spare + grid.ROW_PIXELS) if side]
        raise ValueError(f"{pixels} is not a multiple of {grid.ROW_PIXELS}; use {grid.either(valid)}")
    return pixels


def _not_blank(text: str) -> str:
    if not text.strip():
        raise ValueError("is empty")
    return text


class Picture(Protocol):
    """An image in memory: Pillow's, or an array."""

    @property
    def size(self) -> Any: ...


class ImageFile(bytes):
    """An image file's content, as from an upload or a `data:` URL."""

    @property
    def size(self) -> int:
        return len(self)


def _path_or_picture(given: Any) -> Path | Picture:
    if isinstance(given, str) and (header := DATA_URL.match(given)):
        try:
            return ImageFile(base64.b64decode(given[header.end() :]))
        except ValueError:
            raise ValueError("this data: URL is cut short, or is not base64") from None
    if isinstance(given, ImageFile):
        return given
    if hasattr(given, "__array__") or hasattr(type(given), "__array_interface__"):
        return given
    if not isinstance(given, str | PathLike):
        raise ValueError(f"should be an image's path, not {given!r:.60}")
    if "\0" in str(given):
        raise ValueError("a path cannot hold a NUL character")
    return Path(given)


_NUMBER = BeforeValidator(_not_a_truth_value)
_ANY_CASE = BeforeValidator(lambda written: written.strip().lower() if isinstance(written, str) else written)
Keys = Annotated[str, BeforeValidator(_canonical_keys, json_schema_input_type=str | list[str])]
Preset = Annotated[str, AfterValidator(_canonical_preset), Field(examples=list(PRESETS))]
Clause = Annotated[str, Field(max_length=limits.CLAUSE_CHARACTERS), AfterValidator(_not_blank)]
Prompt = Annotated[str, Field(max_length=limits.PROMPT_CHARACTERS), AfterValidator(_not_blank)]
Guidance = Annotated[float, _NUMBER]
Time = Annotated[float, Field(ge=0), _NUMBER]
Side = Annotated[int, Field(gt=0, le=limits.VIDEO_SIDE), _NUMBER, AfterValidator(_whole_rows)]
Steps = Annotated[int, Field(ge=1, le=limits.STEPS), _NUMBER]
GivenImage = Annotated[
    Path | Picture, PlainValidator(_path_or_picture, json_schema_input_type=Path), PlainSerializer(lambda given: given)
]
PassFrames = Annotated[
    int, Field(ge=grid.LEAST_DECODED_FRAMES, le=grid.TRAINED_FRAMES), _NUMBER, AfterValidator(_valid_pass_length)
]
Seed = Annotated[int, Field(ge=-(2**63), lt=2**64), _NUMBER]


class Segment(Described):
    """Keys held from `start` up to, but not including, `end`."""

    OTHER_NAMES = MappingProxyType({"from": "start", "begin": "start", "to": "end", "stop": "end", "action": "keys"})

    start: Time
    end: Time
    keys: Keys
    """"W", "W+J+F", ["W", "J"] or preset names. "" is an explicit stop."""

    @model_validator(mode="after")
    def _runs_forward(self) -> Self:
        if self.end <= self.start:
            raise ValueError(f"end ({self.end:g}) must come after start ({self.start:g})")
        return self


class Defaults(Document):
    """What a timeline gets if it does not say. A model folder can bring its own."""

    width: Side = 832
    height: Side = 480
    steps: Steps = 50


class _Settings(Described):
    json_schema: Annotated[str | None, Field(alias="$schema", exclude=True)] = None
    """For editors only."""
    prompt: Prompt | None = None
    """The scene, in words. Needed to generate."""
    first_frame: GivenImage | None = None
    """An image, relative to the timeline's file, or a data: URL. Needed to generate."""
    last_frame: GivenImage | None = None
    """An image for the video to end on, given in the same way."""
    seed: Seed = 0
    steps: Steps | None = None
    """Model evaluations: 50 unless the model has its own default."""
    cfg_scale: Guidance = 1.0
    """Guidance. Any value but 1 doubles the work."""
    width: Side | None = None
    """A multiple of 32: 832 unless the model has its own default."""
    height: Side | None = None
    """A multiple of 32: 480 unless the model has its own default."""


class Actions(Described):
    """What is done, at exactly one level: preset, segments, frames, slots or clauses."""

    num_frames: Annotated[int, _NUMBER, AfterValidator(_valid_pass_length)] | None = None
    """One pass of exactly this many frames, 17k+5."""
    duration: Annotated[float, Field(gt=0, le=limits.VIDEO_SECONDS), _NUMBER] | None = None
    """Seconds to hold a preset for."""
    unit: Annotated[Unit, _ANY_CASE] | None = None
    """What the segments' start and end count."""
    fps: Annotated[float, Field(gt=0, le=limits.FPS), _NUMBER] = grid.FPS
    """The rate that the input's frame numbers count in. The video is always 24."""
    gaps: Annotated[Literal["still", "hold"], _ANY_CASE] = "still"
    """What time with no input means."""
    pooling: Annotated[Pooling, _ANY_CASE] | None = None
    """How frames become slots: snap for segments and max for frames, unless given."""

    preset: Preset | None = None
    """One key state for the whole video."""
    segments: Annotated[list[Segment], Field(max_length=limits.SEGMENTS)] | None = None
    """In any order. Where they overlap, their keys add up."""
    frames: Annotated[list[Keys | None], BeforeValidator(_not_too_many_changes)] | None = None
    """A key state for each frame. null is no input."""
    slots: Annotated[list[Keys | None], BeforeValidator(_as_lists)] | None = None
    """A key state for each slot, 5k+2 of them. null is no input."""
    clauses: list[Clause] | None = None
    """A sentence for each slot, 5k+2 of them, passed as written. [] means no action rows and no mask."""

    @property
    def level(self) -> Level:
        return next(level for level in LEVELS if getattr(self, level) is not None)

    @property
    def counts_slots(self) -> bool:
        return bool(self.slots or self.clauses or (self.segments and self.unit == "slots"))

    @property
    def is_one_pass(self) -> bool:
        """Whether they set its length themselves."""
        return bool(self.num_frames or self.counts_slots or self.clauses is not None)

    @property
    def pooled_by(self) -> Pooling | None:
        if self.frames:
            return self.pooling or "max"
        return (self.pooling or "snap") if self.segments else None

    @model_validator(mode="after")
    def _has_one_level(self) -> Self:
        given = [level for level in LEVELS if getattr(self, level) is not None]
        if not given:
            raise ValueError(f"the timeline has no actions: give one of {', '.join(LEVELS)}")
        if len(given) > 1:
            raise ValueError(f"the actions must come at one level, but {' and '.join(given)} are given")
        if self.level != "clauses" and not getattr(self, self.level):
            raise ValueError(f'{self.level} is empty; for a video with no movement, use "preset": "still"')
        return self

    @model_validator(mode="after")
    def _has_one_length(self) -> Self:
        if self.duration is not None and self.preset is None:
            raise ValueError(f"duration goes with a preset; {self.level} set their own length")
        if self.duration is not None and self.num_frames is not None:
            raise ValueError("give duration or num_frames, not both")
        return self

    @model_validator(mode="after")
    def _segments_fit_their_unit(self) -> Self:
        if self.segments and self.unit is None:
            raise ValueError('segments need a unit: add "unit": "seconds", "frames" or "slots"')
        for index, segment in enumerate(self.segments or []):
            if self.unit != "seconds" and (segment.start % 1 or segment.end % 1):
                raise ValueError(
                    f"segments[{index}]: {self.unit} are whole numbers, not {segment.start:g} to {segment.end:g}"
                )
        return self


class Cue(Described):
    """A new pass starts here. With nothing but `at`, that is all that it does."""

    OTHER_NAMES = MappingProxyType(dict.fromkeys(("time", "start", "seconds"), "at") | {"text": "prompt"})

    at: Annotated[Time, Field(le=limits.VIDEO_SECONDS)]
    """In seconds. The frame at this time is the pass's first new one."""
    prompt: Prompt | None = None
    """Holds from here on."""
    event: Prompt | None = None
    """Added to the prompt for this one pass: a spoken line, a door that slams."""
    seed: Seed | None = None
    """Holds from here on."""
    actions: Actions | None = None
    """Replace the actions from here on, as a take's do: their time 0 is the cue."""

    @property
    def frame(self) -> int:
        return grid.frame_from(self.at)


class Timeline(Actions, _Settings):
    """What to generate. The actions come at exactly one level: preset, segments, frames, slots or clauses."""

    OTHER_NAMES = MappingProxyType(
        dict.fromkeys(("image", "image_path", "init_image"), "first_frame")
        | dict.fromkeys(("end_frame", "end_image", "last_image"), "last_frame")
        | dict.fromkeys(("cfg", "guidance", "guidance_scale"), "cfg_scale")
        | dict.fromkeys(("num_steps", "num_inference_steps"), "steps")
        | {"scene_prompt": "prompt", "action_preset": "preset", "actions": "segments", "frame_rate": "fps"}
    )

    cues: Annotated[list[Cue], Field(max_length=limits.CUES)] | None = None
    """In any order. With any, the video ends where the actions end."""
    pass_frames: PassFrames | None = None
    """Passes shorter than the trained 124 frames: 17k+5, from 22. The video then ends where the actions end."""
    wording: GivenWording | None = None
    """Other phrases for the clauses, or the name of a shipped wording: first-person."""

    @property
    def is_padded(self) -> bool:
        """Whether its video lasts a whole pass though its actions end sooner."""
        return not (self.cues or self.pass_frames)

    @property
    def cues_by_frame(self) -> dict[int, Cue]:
        """In the order of their frames."""
        return {cue.frame: cue for cue in sorted(self.cues or (), key=lambda cue: cue.at)}

    @property
    def images(self) -> dict[str, Path | Picture]:
        """Those that are given, by their fields' names."""
        return {name: image for name in IMAGES if (image := getattr(self, name)) is not None}

    def without_images(self) -> dict[str, Any]:
        """As JSON holds it."""
        return self.model_dump(mode="json", exclude_none=True, exclude=set(IMAGES))

    def size(self, defaults: Defaults) -> tuple[int, int]:
        return self.width or defaults.width, self.height or defaults.height

    def with_defaults(self, defaults: Defaults) -> Self:
        return self.model_copy(update={name: getattr(self, name) or default for name, default in defaults})

    @model_validator(mode="after")
    def _can_have_short_passes(self) -> Self:
        if self.pass_frames and self.is_one_pass and not self.cues:
            raise ValueError("pass_frames is for a chain, but num_frames, slots or clauses make one pass of their own")
        return self

    @model_validator(mode="after")
    def _cues_have_their_own_frames(self) -> Self:
        seen: dict[int, int] = {}
        for index, cue in enumerate(self.cues or ()):
            if (earlier := seen.setdefault(cue.frame, index)) != index:
                raise ValueError(f"cues[{earlier}] and cues[{index}] both fall on frame {cue.frame}. Write them as one")
            if cue.actions and not cue.frame:
                raise ValueError(f"cues[{index}] is at 0, so its actions would replace all of the timeline's own")
        return self
