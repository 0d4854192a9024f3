"""How a record differs from a request, or from another record."""

from collections.abc import Mapping
from typing import Any

from h3run.record.record import Build, Parent, Record, Request


def differing_names(then: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    return [name for name in {**then, **now} if then.get(name) != now.get(name)]


def run_differences(record: Record, request: Request, build: Build, parent: Parent | None) -> list[str]:
    """Why a finished video is not the one now asked for. Where files are kept, and the machine, make no difference."""

    def settings(request: Request, build: Build, parent: Parent | None) -> dict[str, Any]:
        return request.timeline | {
            "first_frame": request.first_frame_sha256,
            "meta": request.meta,
            "parent": parent and parent.video_sha256,
            "at": parent and parent.frames,
            "model": build.weights_sha256,
            "checkpoint": build.lora_sha256,
            "loras": build.loras,
            "video_shift": request.video_shift,
            "audio_shift": request.audio_shift,
            "patch": build.patch_sha256,
            "precision": build.precision,
            "profile": build.profile,
        }

    return differing_names(settings(record.request, record.build, record.parent), settings(request, build, parent))


def build_differences(then: Build, now: Build) -> list[str]:
    """Each thing that could make a result differ, in words."""

    def facts(build: Build) -> dict[str, Any]:
        described = build.bearing_on_bits()
        return described.pop("packages") | described

    return _in_words(facts(then), facts(now))


def kernel_differences(then: Record, now: Record) -> list[str]:
    """In the first pass that has any. A record of format 1 names only its attention's."""
    for before, after in zip(then.result.passes, now.result.passes, strict=False):
        if before.kernels is None or after.kernels is None:
            return _in_words(*({"attention_kernel": record.build.attention_kernel} for record in (then, now)))
        if before.kernels != after.kernels:
            return _in_words(before.kernels, after.kernels)
    return []


def _in_words(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    return [f"{name} was {before.get(name)}, and is now {after.get(name)}" for name in differing_names(before, after)]
