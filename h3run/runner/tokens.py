"""The head's and the clauses' tokens, and the layout that they give."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor
from transformers import AutoTokenizer, Qwen2VLImageProcessorPil

from h3run.routing.layout import Layout, audio_steps
from h3run.schedule import grid

_PICTURE_LABEL = "<Picture 1>: "


@dataclass(frozen=True)
class Tokens:
    """One guidance branch's text."""

    head: dict[str, Tensor]  # as the text encoder takes it
    clauses: list[tuple[int, ...]]
    layout: Layout


def clause_input(ids: Sequence[int]) -> dict[str, Tensor]:
    """A clause as the text encoder takes it."""
    return {"input_ids": torch.tensor([ids])}


class Tokenizer:
    def __init__(self, model_folder: Path) -> None:
        local = {"local_files_only": True, "trust_remote_code": False}
        self._text = AutoTokenizer.from_pretrained(model_folder / "tokenizer", **local)
        self._image = Qwen2VLImageProcessorPil.from_pretrained(model_folder / "processor", **local)

    def plain(self, text: str) -> tuple[int, ...]:
        """Text that spells a special token stays text."""
        return tuple(self._text(text, add_special_tokens=False, split_special_tokens=True).input_ids)

    def branch(self, prompt: str, image: Image.Image, clauses: Sequence[str], frames: int) -> Tokens:
        pixels = self._image(images=[image], return_tensors="pt")
        pads = int(pixels["image_grid_thw"].prod()) // self._image.merge_size**2
        start, pad, end = self._text.convert_tokens_to_ids(["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"])
        label, vision = self.plain(_PICTURE_LABEL), (start, *[pad] * pads, end)
        ids = torch.tensor([label + vision + self.plain(prompt)])

        distinct = {clause: self.plain(clause) for clause in set(clauses)}
        layout = Layout(
            head_rows=ids.shape[1],
            vision_rows=(len(label), len(label) + len(vision)),
            clause_rows=tuple(len(distinct[clause]) for clause in clauses),
            slots=grid.slot_count(frames),
            rows_high=image.height // grid.ROW_PIXELS,
            rows_wide=image.width // grid.ROW_PIXELS,
            audio_steps=audio_steps(frames),
        )
        head = {"input_ids": ids, "mm_token_type_ids": (ids == pad).int(), **pixels}
        return Tokens(head, [distinct[clause] for clause in clauses], layout)
