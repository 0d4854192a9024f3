"""A run's record, from its build, its shot and its passes."""

from collections import Counter
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime

from h3run.loader.model_files import Card
from h3run.loader.pin import load_pin
from h3run.loader.weights import Identity, Weights
from h3run.model.hardware import Hardware
from h3run.model.memory.ram import peak_ram_bytes
from h3run.model.profiles import Profile
from h3run.record import provenance
from h3run.record.record import (
    Build,
    FurtherLora,
    PassResult,
    Record,
    Request,
    Result,
    Routing,
    StoredPlan,
    mask_hashes,
)
from h3run.routing.patch import Patch
from h3run.runner.shot import Shot
from h3run.runner.store import StoredPass
from h3run.schedule.plan import Plan

_IN_A_RESULT = set(PassResult.model_fields)


def build_of(
    weights: Weights, identity: Identity, patch: Patch, card: Card, hardware: Hardware, profile: Profile
) -> Build:
    pin, further = load_pin(), zip(identity.further_sha256s, weights.further, strict=True)
    return Build(
        version=provenance.version(),
        source_sha256=provenance.source_sha256(),
        compute_sha256=provenance.compute_sha256(),
        commit=provenance.commit(),
        upstream_commit=pin.upstream_commit,
        patch_sha256=patch.sha256,
        lora_sha256=identity.lora_sha256,
        loras=[FurtherLora(sha256=sha256, strength=lora.strength) for sha256, lora in further],
        weights_sha256=identity.weights_sha256,
        weight_files=identity.files,
        pinned=patch.sha256 == pin.patch_sha256 and identity.pinned,
        model_notice=card.notice,
        packages=provenance.package_versions(),
        device=str(hardware.device),
        device_name=hardware.name,
        processes=hardware.group.size,
        precision=hardware.precision,
        profile=profile.name,
    )


def record_of(shot: Shot, request: Request, build: Build) -> Record:
    """Of a run that has made no pass yet."""
    result = Result(status="failed", ended="", passes=[], seconds={}, peak_gpu_bytes=None, peak_ram_bytes=None)
    return Record(
        seed=shot.seed,
        clauses=shot.plan.clauses,
        mask_sha256=None,
        build=build,
        request=request,
        parent=shot.parent,
        plan=StoredPlan.of(shot.plan),
        routing=[],
        result=result,
    )


def with_passes(asked: Record, plan: Plan, passes: Sequence[StoredPass], error: str | None = None) -> Record:
    """After an error, `passes` are those that finished."""
    made = [stored.made for stored in passes]
    routing = [Routing(pass_index=index, **dict(seen)) for index, one in enumerate(made) for seen in one.probed]
    results = [
        PassResult(
            frames=plan.new_frames(index),
            reused=it.reused,
            attempts=list(it.attempts),
            **it.made.model_dump(include=_IN_A_RESULT),
        )
        for index, it in enumerate(passes)
    ]
    observed = {
        "attention_kernel": _each_once(kernel for seen in routing for kernel in seen.kernels),
        "placement": _each_once(one.placement for one in made),
    }
    seconds: Counter[str] = Counter()
    for stored in passes:
        seconds.update({} if stored.reused else stored.made.seconds)
    result = Result(
        status="failed" if error else "ok",
        error=error,
        ended=datetime.now(UTC).isoformat(timespec="seconds"),
        passes=results,
        seconds={stage: round(spent, 3) for stage, spent in seconds.items()},
        peak_gpu_bytes=max((one.peak_gpu_bytes for one in made if one.peak_gpu_bytes), default=None),
        peak_ram_bytes=peak_ram_bytes(),
    )
    seen = {"routing": routing, "mask_sha256": mask_hashes(routing, plan.passes), "result": result}
    return asked.model_copy(update=seen | {"build": asked.build.model_copy(update=observed)})


def _each_once(names: Iterable[str]) -> str | None:
    return " + ".join(dict.fromkeys(names)) or None
