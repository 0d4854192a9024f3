"""What one pass is asked to make."""

from dataclasses import dataclass, fields
from functools import cached_property

from PIL import Image

from h3run.files import json_sha256
from h3run.model.model import Model
from h3run.model.tokens import Tokens
from h3run.runner.job import Job
from h3run.runner.sampling import Sigmas
from h3run.schedule.first_frame import pixels_sha256
from h3run.schedule.grid import pass_seed
from h3run.schedule.keys import NO_KEYS, clause_for

_NEGATIVE_PROMPT = " "


@dataclass(frozen=True)
class PassRequest:
    """With the model, this decides every bit of a pass. It does not know its place in a video."""

    prompt: str
    image: Image.Image
    clauses: tuple[str, ...]
    frames: int
    seed: int
    sigmas: Sigmas
    guidance: float

    @cached_property
    def image_sha256(self) -> str:
        return pixels_sha256(self.image)

    @property
    def sha256(self) -> str:
        described = {field.name: getattr(self, field.name) for field in fields(self)}
        return json_sha256(described | {"image": [self.image.size, self.image_sha256]})


def request_of(job: Job, index: int, image: Image.Image, sigmas: Sigmas) -> PassRequest:
    """For one of a job's passes, which starts from `image`."""
    plan, seed = job.plan, pass_seed(job.timeline.seed, index, job.plan.kept_frames)
    clauses = tuple(plan.clauses_of(index))
    return PassRequest(job.prompt, image, clauses, plan.pass_frames, seed, sigmas, job.timeline.cfg_scale)


def tokenize(model: Model, request: PassRequest) -> list[Tokens]:
    """The positive branch's, then with guidance the negative one's. Refuses clauses that cannot be placed."""
    texts = [(request.prompt, request.clauses)]
    if request.guidance != 1:
        texts.append((_NEGATIVE_PROMPT, (clause_for(NO_KEYS),) * len(request.clauses)))
    branches = [model.tokenizer.branch(prompt, request.image, clauses, request.frames) for prompt, clauses in texts]
    for branch in branches:
        branch.layout.check_clauses(model.rules)
    return branches
