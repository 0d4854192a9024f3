"""The head's and the clauses' tokens, and the layout that they give."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor
from transformers import AutoTokenizer, Qwen2VLImageProcessorPil

from h3run.files import json_sha256
from h3run.routing.layout import Layout, audio_steps
from h3run.schedule import grid
from h3run.schedule.images import pixels_sha256

_PICTURE_LABEL = "<Picture {}>: "
_PROMPT_TAGS = (
    "<d>",
    "</d>",
    "<|cutoff|>",
    "<|lyrics_start|>",
    "<|lyrics_end|>",
    "<|caption_start|>",
    "<|caption_end|>",
)


@dataclass(frozen=True)
class Tokens:
    """One guidance branch's text."""

    head: tuple[int, ...]
    images: Sequence[Image.Image]  # the first frame, and any last frame
    clauses: list[tuple[int, ...]]
    layout: Layout

    @cached_property
    def head_sha256(self) -> str:
        return json_sha256([self.head, [(image.size, pixels_sha256(image)) for image in self.images]])


def clause_input(ids: Sequence[int]) -> dict[str, Tensor]:
    """A clause as the text encoder takes it."""
    return {"input_ids": torch.tensor([ids])}


class Tokenizer:
    """The text and image tokenizers. It has no state, so any thread may use it at any time."""

    def __init__(self, model_folder: Path) -> None:
        local = {"local_files_only": True, "trust_remote_code": False}
        self._text = AutoTokenizer.from_pretrained(model_folder / "tokenizer", split_special_tokens=True, **local)
        self._image = Qwen2VLImageProcessorPil.from_pretrained(model_folder / "processor", **local)
        self._tags = {tag: number for tag, number in self._text.get_added_vocab().items() if tag in _PROMPT_TAGS}
        self._around_tags = re.compile(f"({'|'.join(map(re.escape, self._tags)) or '(?!)'})")
        markers = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]
        self._vision_start, self._image_pad, self._vision_end = self._text.convert_tokens_to_ids(markers)

    def plain(self, text: str) -> tuple[int, ...]:
        """MiniMax's own tags, such as `<d>` around speech, are single tokens. Text that spells any other stays text."""
        ids: list[int] = []
        for part in self._around_tags.split(text):
            ids += [self._tags[part]] if part in self._tags else self._text(part, add_special_tokens=False).input_ids
        return tuple(ids)

    def branch(
        self,
        prompt: str,
        image: Image.Image,
        clauses: Sequence[str],
        frames: int,
        last_frame: Image.Image | None = None,
    ) -> Tokens:
        pads = self._image.get_number_of_image_patches(image.height, image.width) // self._image.merge_size**2
        vision = self._vision_start, *[self._image_pad] * pads, self._vision_end
        images, head, vision_rows = [image, last_frame] if last_frame else [image], tuple[int, ...](), []
        for number in range(1, len(images) + 1):
            head += self.plain(_PICTURE_LABEL.format(number)) + vision
            vision_rows.append((len(head) - len(vision), len(head)))
        head += self.plain(prompt)
        distinct = {clause: self.plain(clause) for clause in set(clauses)}
        layout = Layout(
            head_rows=len(head),
            vision_rows=vision_rows[0],
            last_vision_rows=vision_rows[1] if last_frame else None,
            clause_rows=tuple(len(distinct[clause]) for clause in clauses),
            slots=grid.slot_count(frames),
            rows_high=image.height // grid.ROW_PIXELS,
            rows_wide=image.width // grid.ROW_PIXELS,
            audio_steps=audio_steps(frames),
        )
        return Tokens(head, images, [distinct[clause] for clause in clauses], layout)

    def head_input(self, tokens: Tokens) -> dict[str, Tensor]:
        """A head as the text encoder takes it."""
        ids, pixels = torch.tensor([tokens.head]), self._image(images=tokens.images, return_tensors="pt")
        return {"input_ids": ids, "mm_token_type_ids": (ids == self._image_pad).int(), **pixels}
