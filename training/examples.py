"""Training examples: a rendered clip, its clauses' embeddings, and facts about each row that help learning along."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from h3run.model.text_encoder import TextEncoder
from h3run.model.tokens import Tokenizer, clause_input
from h3run.model.vaes import encode_first_frame
from h3run.progress import silent
from h3run.routing.layout import Layout, audio_steps
from h3run.schedule import grid
from h3run.schedule.keys import KeyState, clause_for, keys_by_clause
from training import world
from training.autoencoder import Codec, cameras_by_slot, patches

_HEADS = 128
_PROMPT_WORDS = "A man in a room on a street at night , with soft coloured lights . The camera wall of lanterns".split()  # noqa: SIM905


@dataclass(frozen=True)
class Example:
    layout: Layout
    texts: list[Tensor]
    first_frame: Tensor
    video: Tensor
    hints: list[Tensor]  # for each of the first blocks, [video rows, facts] that its output should reveal


def picture(camera: world.Floats) -> Image.Image:
    return Image.fromarray((world.view(camera, world.wall()) * 255).round().astype(np.uint8))


class Examples:
    def __init__(self, folder: Path, encoder: TextEncoder, vae: Any, codec: Codec, random: np.random.Generator) -> None:
        self._vae, self._codec, self._random = vae, codec, random
        tokenizer = Tokenizer(folder)
        # Heads are unrelated to the clip that they go with, so the model learns to ignore the prompt.
        heads = [
            tokenizer.branch(
                " ".join(random.choice(_PROMPT_WORDS, random.integers(1, 14))),
                picture(world.random_start(random)),
                [],
                22,
            )
            for _ in range(_HEADS)
        ]
        clauses = [clause_input(tokenizer.plain(clause)) for clause in keys_by_clause()]
        with torch.no_grad():
            embeddings = encoder.encode([*map(tokenizer.head_input, heads), *clauses], silent)
        self._heads = list(zip((head.layout for head in heads), embeddings, strict=False))
        self._clauses = dict(zip(keys_by_clause(), embeddings[_HEADS:], strict=True))

    def draw(self, frames: int, audio_share: float = 1.0, obeyed: bool = True) -> Example:
        """`mini` is silent, so most examples can leave out most audio rows. If not `obeyed`, the camera stays put."""
        slots = world.random_slots(self._random, grid.slot_count(frames))
        moves = slots if obeyed else [frozenset()] * len(slots)
        path = world.camera_path(world.random_start(self._random), moves)
        layout, head = self._heads[self._random.integers(_HEADS)]
        clauses = [self._clauses[clause_for(keys)] for keys in slots]
        layout = replace(
            layout,
            clause_rows=tuple(map(len, clauses)),
            slots=len(slots),
            audio_steps=max(1, round(audio_share * audio_steps(frames))),
        )
        with torch.no_grad():
            first_frame = encode_first_frame(self._vae, picture(path[0]))
        return Example(layout, [head, *clauses], first_frame, self._codec.encode(patches(path)), _hints(path, moves))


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
