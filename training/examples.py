"""Training examples: a rendered clip, its clauses' embeddings, and facts about each row that help learning along."""

import string
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from h3run.model.text_encoder import TextEncoder
from h3run.model.tokens import Tokenizer, clause_input
from h3run.model.vaes import encode_image
from h3run.progress import silent
from h3run.routing.layout import AUDIO_TAG, Layout, audio_steps
from h3run.routing.patch import Rules
from h3run.schedule import grid
from h3run.schedule.keys import KeyState, clause_for, keys_by_clause
from training import world
from training.autoencoder import Codec, camera_readout, cameras_by_slot, patches

_HEADS = 128
_MOST_PROMPT_WORDS = 300
_SAMPLED_PROMPT_ROWS, _SAMPLED_AUDIO_STEPS = 16, 10
_PROMPT_WORDS = "A man in a room on a street at night , with soft coloured lights . The camera wall of lanterns".split()  # noqa: SIM905


@dataclass(frozen=True)
class SampledLayout(Layout):
    """Has a few of the head's and audio rows, spread over the times of all. Each counts for `stride` in attention."""

    head_stride: float = 1
    audio_stride: float = 1

    def positions(self, rules: Rules) -> NDArray[np.float64]:
        positions, head, is_audio = super().positions(rules), slice(self.head_rows), self.tags() == AUDIO_TAG
        positions[head, 0] += (positions[head, 0] - self.head_rows + 1) * (self.head_stride - 1)
        positions[is_audio, 0] += (positions[is_audio, 0] - self.text_rows + 0.5) * (self.audio_stride - 1)
        return positions


@dataclass(frozen=True)
class Example:
    layout: SampledLayout
    texts: list[Tensor]
    first_frame: Tensor
    video: Tensor
    camera_readout: Tensor
    hints: list[Tensor]  # for each of the first blocks, [video rows, facts] that its output should reveal


def picture(camera: world.Floats) -> Image.Image:
    return Image.fromarray((world.view(camera, world.wall()) * 255).round().astype(np.uint8))


def short_prompt(random: np.random.Generator) -> str:
    return " ".join(random.choice(_PROMPT_WORDS, random.integers(1, 14)))


def any_prompt(random: np.random.Generator) -> str:
    """Known words, the clauses' words, and made-up ones, in a mix of its own."""
    told = " ".join(random.choice(list(keys_by_clause()), 4)).split()
    made_up = [
        "".join(random.choice(list(letters), random.integers(1, 9)))
        for letters in [string.ascii_lowercase] * 50 + [string.printable + "éñ夜光街"] * 6
    ]
    kinds = _PROMPT_WORDS, told, made_up
    chosen = random.choice(len(kinds), int(_MOST_PROMPT_WORDS ** random.random()), p=random.dirichlet([1, 0.5, 2]))
    return " ".join(random.choice(kinds[kind]) for kind in chosen)


class Examples:
    def __init__(
        self,
        folder: Path,
        encoder: TextEncoder,
        vae: Any,
        codec: Codec,
        random: np.random.Generator,
        prompt: Callable[[np.random.Generator], str],
    ) -> None:
        self._vae, self._codec, self._random = vae, codec, random
        tokenizer = Tokenizer(folder)
        # Heads are unrelated to the clip that they go with, so the model learns to ignore the prompt.
        heads = [tokenizer.branch(prompt(random), picture(world.random_start(random)), [], 22) for _ in range(_HEADS)]
        clauses = [clause_input(tokenizer.plain(clause)) for clause in keys_by_clause()]
        with torch.no_grad():
            embeddings = encoder.encode([*map(tokenizer.head_input, heads), *clauses], silent)
        self._heads = list(zip((head.layout for head in heads), embeddings, strict=False))
        self._clauses = dict(zip(keys_by_clause(), embeddings[_HEADS:], strict=True))

    def draw(self, frames: int, audio_share: float = 1.0) -> Example:
        """`mini` is silent, so most examples can leave out most audio rows."""
        slots = world.random_slots(self._random, grid.slot_count(frames))
        start, steps = world.random_start(self._random), max(1, round(audio_share * audio_steps(frames)))
        layout, head = self._heads[self._random.integers(_HEADS)]
        return self._example(start, slots, True, head, replace(SampledLayout(**asdict(layout)), audio_steps=steps))

    def draw_play(self, frames: int, spread: float = 1.0, is_sampled: bool = True, obeyed: bool = True) -> Example:
        """Two-handed play from any distance. Sampled, a long prompt and all the audio cost only a few rows.

        If not `obeyed`, the camera stays put.
        """
        slots = world.random_play(self._random, grid.slot_count(frames))
        layout, head = self._heads[self._random.integers(_HEADS)]
        prompt_start, steps = layout.vision_rows[1], audio_steps(frames)
        sizes: dict[str, Any] = {"audio_steps": steps}
        if is_sampled:
            kept = np.sort(self._random.permutation(np.arange(prompt_start, len(head)))[:_SAMPLED_PROMPT_ROWS])
            head = head[np.r_[:prompt_start, kept]]
            sizes = {"head_rows": len(head), "head_stride": layout.head_rows / len(head)}
            sizes |= {"audio_steps": _SAMPLED_AUDIO_STEPS, "audio_stride": steps / _SAMPLED_AUDIO_STEPS}
        start = world.start_anywhere(self._random, spread)
        return self._example(start, slots, obeyed, head, SampledLayout(**asdict(layout) | sizes))

    def _example(
        self, start: world.Floats, slots: list[KeyState], obeyed: bool, head: Tensor, layout: SampledLayout
    ) -> Example:
        moves = slots if obeyed else [frozenset()] * len(slots)
        path = world.camera_path(start, moves)
        clauses = [self._clauses[clause_for(keys)] for keys in slots]
        layout = replace(layout, clause_rows=tuple(map(len, clauses)), slots=len(slots))
        with torch.no_grad():
            first_frame = encode_image(self._vae, picture(path[0]))
        video, readout = self._codec.encode(patches(path)), camera_readout(self._codec, path)
        return Example(layout, [head, *clauses], first_frame, video, readout, _hints(path, moves))


def _hints(path: world.Floats, slots: Sequence[KeyState]) -> list[Tensor]:
    """The steps from keys to pixels: speed and start, distance covered, then the place on the wall that a row shows."""
    cameras = torch.from_numpy(cameras_by_slot(path).mean(1))[:, None]  # [slots, 1, 3]
    start = torch.from_numpy(path[0])
    speeds = torch.from_numpy(np.stack([world.speed(keys) for keys in slots]))[:, None] * torch.tensor([1, 1.5, 300])
    xs, ys = (
        torch.arange(grid.ROW_PIXELS / 2, side, grid.ROW_PIXELS) - side / 2 for side in (world.WIDTH, world.HEIGHT)
    )
    offsets = torch.cartesian_prod(ys, xs).flip(1)  # [rows of a slot, (x, y)]

    def phases(camera: Tensor, *harmonics: int) -> Tensor:
        angles = (camera[..., :2] + offsets * (-camera[..., 2:]).exp()) * (2 * torch.pi / world.PERIOD)
        return 1.4 * torch.cat([wave(n * angles) for n in harmonics for wave in (torch.cos, torch.sin)], -1)

    def facts(*parts: Tensor) -> Tensor:
        return torch.cat([part.expand(len(slots), len(offsets), -1) for part in parts], -1).flatten(0, 1)

    covered = (cameras - start) * torch.tensor([1 / 25, 1 / 25, 6])
    return [
        facts(speeds, offsets / 32),
        facts(speeds, offsets / 32, covered, phases(start, 1), 4 * start[2:]),
        facts(covered, phases(cameras, 1), 4 * cameras[..., 2:]),
        facts(phases(cameras, 1, 2, 3)),
    ]
