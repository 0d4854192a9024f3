"""Profiles: how much exactness to trade for speed. Imports no torch."""

from pydantic import BaseModel

from h3run.errors import InputError
from h3run.resources import read_config

DEFAULT_PROFILE = "exact"
_STEPS_OF_THE_STRIDES = 50


class Stride(BaseModel, frozen=True):
    until: float
    every: int


class Profile(BaseModel, frozen=True):
    name: str
    matmuls: tuple[str, ...] = ()  # 8-bit ones, of which the first that works on the card is used
    full_precision_ends: float = 0.0
    evaluate: tuple[Stride, ...] = (Stride(until=1.0, every=1),)

    def eight_bit_blocks(self, blocks: int) -> range:
        ends = round(self.full_precision_ends * blocks)
        return range(ends, blocks - ends) if self.matmuls else range(0)

    def evaluated_steps(self, steps: int) -> list[int]:
        """The steps that run the model. With fewer than 50 the strides shrink, so that none spans more noise."""

        def stride(step: int) -> int:
            every = next(stride.every for stride in self.evaluate if step / steps < stride.until)
            return max(1, every * min(steps, _STEPS_OF_THE_STRIDES) // _STEPS_OF_THE_STRIDES)

        return [step for step in range(steps) if step % stride(step) == 0]


def load_profile(name: str) -> Profile:
    profiles = read_config("profiles")
    if name not in profiles:
        raise InputError(f"unknown profile {name!r}; choose one of: {', '.join(profiles)}")
    return Profile(name=name, **profiles[name])
