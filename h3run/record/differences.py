"""How a record differs from a request, or from another record."""

from collections.abc import Mapping
from typing import Any

from h3run.record.record import Build, Record


def differing_names(then: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    return [name for name in {**then, **now} if then.get(name) != now.get(name)]


def run_differences(finished: Record, asked: Record) -> list[str]:
    """Why a finished video is not the one now asked for. Where files are kept, and the machine, make no difference."""

    def settings(record: Record) -> dict[str, Any]:
        request, parent = record.request, record.parent
        inputs = {"first_frame": request.first_frame_sha256, "meta": request.meta, "precision": record.build.precision}
        cut = {"parent": parent and parent.video_sha256, "at": parent and parent.frames}
        return request.timeline | inputs | cut | model_identity(record)

    return differing_names(settings(finished), settings(asked))


def model_identity(record: Record) -> dict[str, Any]:
    """What its model computes, by the `Runner`'s option that decides each part."""
    request, build = record.request, record.build
    return {
        "model": build.weights_sha256,
        "checkpoint": build.lora_sha256,
        "loras": [[lora.sha256, lora.strength] for lora in build.loras],
        "video_shift": request.video_shift,
        "audio_shift": request.audio_shift,
        "patch": build.patch_sha256,
        "profile": build.profile,
    }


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
