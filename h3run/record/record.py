"""The run record. docs/record.md describes each field; what a released format stored must stay readable.

Every type here is the record's own, so that no change to the code's types can change what is stored.
"""

import json
import re
from collections.abc import Mapping, Sequence
from itertools import groupby
from pathlib import Path, PureWindowsPath
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from h3run.documents import validate
from h3run.errors import InputError
from h3run.files import json_sha256
from h3run.record.upgrade import FORMAT, upgrade
from h3run.routing.layout import Layout
from h3run.schedule.plan import LEFT_OUT_IF_NONE, Plan, Slot
from h3run.schedule.timeline import IMAGES, Timeline

CHECKSUM = "record_sha256"

_NO_BEARING_ON_BITS = {"version", "source_sha256", "commit", "weight_files", "pinned", "model_notice", "device"}
_NO_BEARING_ON_BITS |= {"attention_kernel", "placement"}


class Part(BaseModel):
    # Fields that another release wrote are kept, not dropped.
    model_config = ConfigDict(frozen=True, extra="allow", validate_by_name=True, serialize_by_alias=True)


class FurtherLora(Part):
    sha256: str
    strength: float


class Build(Part):
    version: str
    source_sha256: str
    compute_sha256: str
    commit: str | None
    upstream_commit: str
    patch_sha256: str
    lora_sha256: str | None
    loras: list[FurtherLora] = []
    weights_sha256: str
    weight_files: dict[str, str]
    pinned: bool | None
    model_notice: str | None
    packages: dict[str, str]
    device: str
    device_name: str
    processes: int = 1
    precision: str
    profile: str
    attention_kernel: str | None = None
    placement: str | None = None

    def bearing_on_bits(self) -> dict[str, Any]:
        """All that could change a result, besides the kernels that ran. A field that is added is covered unasked."""
        return self.model_dump(exclude=_NO_BEARING_ON_BITS)


class Request(Part):
    timeline: dict[str, Any]
    first_frame_sha256: str
    last_frame_sha256: Annotated[str | None, LEFT_OUT_IF_NONE] = None
    attempts: int = 1
    model: str | None
    checkpoint: str | None
    loras: list[str] = []
    video_shift: float | None = None
    audio_shift: float | None = None
    patch: str
    patch_text: str
    meta: Annotated[Any, LEFT_OUT_IF_NONE] = None

    @property
    def image_sha256s(self) -> dict[str, str]:
        return {name: sha256 for name in IMAGES if (sha256 := getattr(self, f"{name}_sha256"))}


class StoredSlot(Part):
    slot: int
    pass_index: int = Field(alias="pass")
    frames: tuple[int, int]
    raw: Annotated[list[str] | None, LEFT_OUT_IF_NONE] = None
    pooled: str | None
    keys: str | None
    source: str
    clause: str
    losses: list[str]
    shift_frames: Annotated[int | None, LEFT_OUT_IF_NONE] = None
    rollover_seconds: Annotated[float | None, LEFT_OUT_IF_NONE] = None
    dropped: Annotated[list[str] | None, LEFT_OUT_IF_NONE] = None


class StoredPlannedPass(Part):
    frames: tuple[int, int]
    pass_frames: int
    slots: tuple[int, int]
    prompt: str
    seed: int
    is_at_a_cue: bool


class StoredPlan(Part):
    level: str
    pooling: str | None
    num_frames: int
    passes: int
    pass_frames: int
    padding_frames: int
    chain: list[StoredPlannedPass]
    clauses: list[str]
    slots: list[StoredSlot]
    notes: list[str]

    @classmethod
    def of(cls, plan: Plan) -> Self:
        return cls.model_validate(plan, from_attributes=True)


class StoredLayout(Part):
    head_rows: int
    vision_rows: tuple[int, int]
    clause_rows: tuple[int, ...]
    slots: int
    rows_high: int
    rows_wide: int
    audio_steps: int
    last_vision_rows: Annotated[tuple[int, int] | None, LEFT_OUT_IF_NONE] = None

    @classmethod
    def of(cls, layout: Layout) -> Self:
        return cls.model_validate(layout, from_attributes=True)

    def as_layout(self) -> Layout:
        return Layout(**{name: getattr(self, name) for name in StoredLayout.model_fields})


class Probed(Part):
    """What the probe saw on one guidance branch."""

    branch: Literal["positive", "negative"]
    rows: int
    layout: StoredLayout
    mask_sha256: str | None
    kernels: list[str]
    blocks: int
    refiner: str
    closed_routes: int | None = None
    largest_share_error: float


class Routing(Probed):
    pass_index: int = Field(alias="pass")


class Attempt(Part):
    seed: int
    verdict: Literal["pass", "fail", "undecidable"]


class PassResult(Part):
    seed: int
    prompt: str
    first_frame_sha256: str | None = None
    latents_sha256: str
    evaluations: int
    kernels: dict[str, str]
    frames: tuple[int, int]
    reused: bool | None = None
    attempts: list[Attempt] = []  # none if it was not judged


class MadeBy(Part):
    frames: tuple[int, int]
    build: Build
    video_shift: float | None = None
    audio_shift: float | None = None


class Parent(Part):
    """The video that this one goes on from. The lists cover its kept frames, as far as they are known."""

    video_sha256: str
    frames: int
    slots: list[StoredSlot] = []
    passes: list[PassResult] = []
    builds: list[MadeBy] = []
    cuts: list[int] = []  # of the takes that it came from

    def before(self, own: Plan) -> Plan:
        return own.model_copy(update={"kept_slots": [validate(Slot, slot.model_dump()) for slot in self.slots]})


class Result(Part):
    status: Literal["ok", "failed"]
    error: str | None = None
    video_sha256: str | None = None
    pictures_sha256: str | None = None
    sound_sha256: str | None = None
    ended: str
    passes: list[PassResult]
    seconds: dict[str, float]
    peak_gpu_bytes: int | None
    peak_ram_bytes: int | None


class Record(Part):
    format: int = FORMAT
    upgraded_from: Annotated[int | None, LEFT_OUT_IF_NONE] = None
    seed: int
    clauses: list[str]
    mask_sha256: str | list[str | None] | None
    build: Build
    request: Request
    parent: Parent | None = None
    plan: StoredPlan
    routing: list[Routing]
    result: Result

    @property
    def kept_frames(self) -> int:
        return self.parent.frames if self.parent else 0

    @property
    def timeline(self) -> Timeline:
        return validate(Timeline, self.request.timeline)

    @property
    def all_passes(self) -> list[PassResult]:
        """Those of the kept frames too, as far as they are known."""
        return [*(self.parent.passes if self.parent else ()), *self.result.passes]

    @property
    def joins(self) -> list[int]:
        """The frames that begin another pass."""
        return [made.frames[0] for made in self.all_passes if made.frames[0]]

    @property
    def cuts(self) -> list[int]:
        return [*self.parent.cuts, self.parent.frames] if self.parent else []

    @property
    def prompts(self) -> list[tuple[tuple[int, int], str]]:
        """Each prompt, after the frames that were made with it."""
        runs = (list(run) for _, run in groupby(self.all_passes, lambda made: made.prompt))
        return [((run[0].frames[0], run[-1].frames[1]), run[0].prompt) for run in runs]

    def whole_plan(self) -> Plan:
        """Its shown slots cover the kept frames too."""
        own = validate(Plan, self.plan.model_dump() | {"kept_frames": self.kept_frames})
        return self.parent.before(own) if self.parent else own

    def as_parent(self, video_sha256: str, frames: int) -> Parent:
        """What a video that keeps so many of this one's frames records of them."""

        def kept(parts: Sequence[Any]) -> list[Any]:
            shown = (part for part in parts if part.frames[0] < frames)
            return [it.model_copy(update={"frames": (it.frames[0], min(it.frames[1], frames))}) for it in shown]

        shifts = {"video_shift": self.request.video_shift, "audio_shift": self.request.audio_shift}
        own = MadeBy(frames=(self.kept_frames, self.plan.num_frames), build=self.build, **shifts)
        builds = [*(self.parent.builds if self.parent else ()), own]
        if len(builds) > 1 and builds[-2].model_copy(update={"frames": own.frames}) == own:
            builds[-2:] = [own.model_copy(update={"frames": (builds[-2].frames[0], own.frames[1])})]
        slots = [slot.until(frames) for slot in self.whole_plan().shown_slots() if slot.frames[0] < frames]
        return Parent(
            video_sha256=video_sha256,
            frames=frames,
            slots=[StoredSlot(**slot.model_dump()) for slot in slots],
            passes=kept(self.all_passes),
            builds=kept(builds),
            cuts=[cut for cut in self.cuts if cut < frames],
        )

    def with_result(self, **fields: Any) -> "Record":
        return self.model_copy(update={"result": self.result.model_copy(update=fields)})

    def naming(self, images: Mapping[str, Path]) -> "Record":
        """With a timeline that names these images beside it. A take's first frame is not its timeline's start."""
        names = {name: path.name for name, path in images.items() if not (self.parent and name == "first_frame")}
        request = self.request.model_copy(update={"timeline": self.request.timeline | names})
        return self.model_copy(update={"request": request})

    def without_paths(self) -> "Record":
        """To pass on: a path tells its user's name, and more."""
        request = self.request
        names = {
            "model": request.model and PureWindowsPath(request.model).name,  # which splits at both kinds of slash
            "checkpoint": request.checkpoint and PureWindowsPath(request.checkpoint).name,
            "loras": [PureWindowsPath(path).name for path in request.loras],
        }
        bare = self.model_copy(update={"request": request.model_copy(update=names)})
        return bare.with_result(error=self.result.error and before_any_path(self.result.error))

    def as_file(self) -> str:
        """With a checksum of all the rest."""
        fields = self.model_dump(mode="json")
        return json.dumps(fields | {CHECKSUM: json_sha256(fields)}, indent=1, ensure_ascii=False) + "\n"


def before_any_path(message: str) -> str:
    """Where a path ends cannot be told, since it may have spaces."""
    return re.sub(r"(?s)(?<![\w.:/])(~?/|[A-Za-z]:[\\/]|\\\\)\S.*", "… (the rest names a local file)", message)


def mask_hashes(routing: Sequence[Routing], passes: int) -> str | list[str | None] | None:
    """The positive branch's: one for a single pass, a list for a chained video."""
    hashes = [branch.mask_sha256 for branch in routing if branch.branch == "positive"]
    return hashes if passes > 1 else next(iter(hashes), None)


def parse_record(text: str | bytes) -> Record:
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"the record is not valid JSON: {error}") from None
    if not isinstance(fields, dict) or "format" not in fields:
        raise InputError("this is not an h3run record")
    fields.pop(CHECKSUM, None)  # it belongs to the file
    return validate(Record, upgrade(fields))
