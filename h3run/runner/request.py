"""What one pass is asked to make."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property

from PIL import Image

from h3run.files import json_sha256
from h3run.model.model import Model
from h3run.model.tokens import Tokens
from h3run.routing.layout import Layout
from h3run.runner.sampling import Sigmas, sigmas_of
from h3run.runner.shot import Shot
from h3run.schedule.images import pixels_sha256
from h3run.schedule.keys import NO_KEYS, clause_for

_NEGATIVE_PROMPT = " "


@dataclass(frozen=True)
class PassRequest:
    """With the model, this decides every bit of a pass. It does not know its place in a video."""

    prompt: str
    image: Image.Image
    last_frame: Image.Image | None
    clauses: tuple[str, ...]
    frames: int
    seed: int
    sigmas: Sigmas
    guidance: float
    branches: Sequence[Tokens]  # the positive one's tokens, then with guidance the negative one's

    @property
    def largest_layout(self) -> Layout:
        return max((branch.layout for branch in self.branches), key=lambda layout: layout.rows)

    @cached_property
    def image_sha256(self) -> str:
        return pixels_sha256(self.image)

    @property
    def sha256(self) -> str:
        described = {field.name: getattr(self, field.name) for field in fields(self) if field.name != "branches"}
        last_frame = self.last_frame and pixels_sha256(self.last_frame)
        return json_sha256(described | {"image": [self.image.size, self.image_sha256], "last_frame": last_frame})


def request_of(model: Model, shot: Shot, index: int = 0, image: Image.Image | None = None) -> PassRequest:
    """For one of a shot's passes, which starts from `image`. Refuses clauses that cannot be placed."""
    timeline, planned, image = shot.timeline, shot.plan.chain[index], image or shot.first_frame
    assert planned.prompt and timeline.steps
    prompt, clauses, frames = planned.prompt, tuple(shot.plan.clauses_of(index)), planned.pass_frames
    texts = [(prompt, clauses)]
    if timeline.cfg_scale != 1:
        still = timeline.wording.clause(NO_KEYS) if timeline.wording else clause_for(NO_KEYS)
        texts.append((_NEGATIVE_PROMPT, (still,) * len(clauses)))
    last_frame = shot.images.get("last_frame") if index == shot.plan.passes - 1 else None
    branches = [model.tokenizer.branch(text, image, own_clauses, frames, last_frame) for text, own_clauses in texts]
    for branch in () if shot.recorded else branches:  # what an earlier release made can be made again
        branch.layout.check_clauses(model.rules)
    sigmas = sigmas_of(model.description.configs, timeline.steps)
    return PassRequest(prompt, image, last_frame, clauses, frames, planned.seed, sigmas, timeline.cfg_scale, branches)
