"""The run record. docs/record.md describes each field; what a released format stored must stay readable."""

import json
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from h3run.documents import validate
from h3run.errors import InputError
from h3run.routing.layout import Layout
from h3run.schedule.plan import Plan

FORMAT = 1


class Part(BaseModel):
    # Fields that a later build adds are kept, not dropped.
    model_config = ConfigDict(frozen=True, extra="allow", validate_by_name=True, serialize_by_alias=True)


class Build(Part):
    version: str
    source_sha256: str
    commit: str | None
    upstream_commit: str
    patch_sha256: str
    lora_sha256: str | None
    weights_sha256: str
    weight_files: dict[str, str]
    pinned: bool | None
    model_notice: str | None
    packages: dict[str, str]
    device: str
    device_name: str
    precision: str
    profile: str
    attention_kernel: str | None = None
    placement: str | None = None


class Request(Part):
    timeline: dict[str, Any]
    first_frame_sha256: str
    model: str | None
    checkpoint: str | None
    patch: str
    patch_text: str


class Routing(Part):
    """What the probe saw on one guidance branch of one pass."""

    pass_index: int = Field(alias="pass")
    branch: Literal["positive", "negative"]
    rows: int
    layout: Layout
    mask_sha256: str | None
    kernels: list[str]
    blocks: int
    refiner: str
    largest_forbidden_read: float
    largest_share_error: float


class PassResult(Part):
    seed: int
    latents_sha256: str
    evaluations: int


class Result(Part):
    status: Literal["ok", "failed"]
    error: str | None = None
    video_sha256: str | None = None
    ended: str
    passes: list[PassResult]
    seconds: dict[str, float]
    peak_gpu_bytes: int | None
    peak_ram_bytes: int | None


class Record(Part):
    format: int = FORMAT
    seed: int
    clauses: list[str]
    mask_sha256: str | list[str | None] | None
    build: Build
    request: Request
    plan: Plan
    routing: list[Routing]
    result: Result

    def with_video_hash(self, video_sha256: str | None) -> "Record":
        return self.model_copy(update={"result": self.result.model_copy(update={"video_sha256": video_sha256})})


def mask_hashes(routing: list[Routing], plan: Plan) -> str | list[str | None] | None:
    """The positive branch's: one for a single pass, a list for a chained video."""
    hashes = [branch.mask_sha256 for branch in routing if branch.branch == "positive"]
    return hashes if plan.passes > 1 else next(iter(hashes), None)


def parse_record(text: str | bytes) -> Record:
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"the record is not valid JSON: {error}") from None
    if not isinstance(fields, dict) or "format" not in fields:
        raise InputError("this is not an h3run record")
    if fields["format"] != FORMAT:
        raise InputError(f"the record has format {fields['format']!r}, and this h3run reads {FORMAT}: upgrade it")
    return validate(Record, fields)


def differing_names(then: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    return [name for name in {**then, **now} if then.get(name) != now.get(name)]


def run_differences(record: Record, request: Request, build: Build) -> list[str]:
    """Why a finished video is not the one now asked for. Where files are kept, and the machine, make no difference."""

    def settings(request: Request, build: Build) -> dict[str, Any]:
        return request.timeline | {
            "first_frame": request.first_frame_sha256,
            "model": build.weights_sha256,
            "checkpoint": build.lora_sha256,
            "patch": build.patch_sha256,
            "precision": build.precision,
            "profile": build.profile,
        }

    return differing_names(settings(record.request, record.build), settings(request, build))


def build_differences(then: Build, now: Build) -> list[str]:
    """Each thing that could make a replay differ, in words."""

    def facts(build: Build) -> dict[str, Any]:
        ignored = {"weight_files", "pinned", "model_notice", "packages", "device", "placement"}
        return build.model_dump(exclude=ignored) | build.packages

    before, after = facts(then), facts(now)
    return [f"{name} was {before.get(name)}, and is now {after.get(name)}" for name in differing_names(before, after)]
