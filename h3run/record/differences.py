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
        inputs = {"meta": request.meta, "attempts": request.attempts, "precision": record.build.precision}
        inputs |= request.image_sha256s
        inputs |= model_identity(record.build, request.video_shift, request.audio_shift)
        if parent is None:
            return request.timeline | inputs
        # A take is its parent's frames and its own passes, however its timeline words the frames that it keeps.
        cut, first = {"parent": parent.video_sha256, "at": parent.frames, "seed": record.seed}, record.plan.chain[0]
        cues = [cue for frame, cue in record.timeline.cues_by_frame.items() if frame > parent.frames]
        passes = {"actions": (record.clauses, record.plan.num_frames), "prompt": first.prompt, "cues": cues}
        own = {name: request.timeline.get(name) for name in ("steps", "cfg_scale", "width", "height", "pass_frames")}
        return own | inputs | cut | passes

    return differing_names(settings(finished), settings(asked))


def model_identity(build: Build, video_shift: float | None = None, audio_shift: float | None = None) -> dict[str, Any]:
    """What a model computes, by the `Runner`'s option that decides each part."""
    return {
        "model": build.weights_sha256,
        "checkpoint": build.lora_sha256,
        "loras": [[lora.sha256, lora.strength] for lora in build.loras],
        "video_shift": video_shift,
        "audio_shift": audio_shift,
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
    """In the first pass that has any, of the kernels that the earlier record names."""
    for before, after in zip(then.result.passes, now.result.passes, strict=False):
        if found := _in_words(before.kernels, {name: after.kernels.get(name) for name in before.kernels}):
            return found
    return []


def _in_words(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    return [f"{name} was {before.get(name)}, and is now {after.get(name)}" for name in differing_names(before, after)]
