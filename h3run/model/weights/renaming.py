"""Weights under MiniMax's or ComfyUI's names, as a source with diffusers' names and rows."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from diffusers.loaders.single_file_utils import convert_minimax_h3_transformer_checkpoint_to_diffusers
from torch import Tensor

from h3run.errors import InputError
from h3run.model.weights import pruned
from h3run.model.weights.quantized import Quantized, Weight
from h3run.model.weights.tensors import TensorSource, Wanted
from h3run.parallel.group import ALONE, Group

Rule = Callable[[str, Tensor], dict[str, Tensor]]
"""From a stored name and the numbers of its rows, to each of our names that it holds, with its rows in our order."""

_VAE_NAMES = {
    r"^encoder\.down\.(\d+)\.block\.": r"encoder.down_blocks.\1.resnets.",
    r"^encoder\.down\.(\d+)\.downsample\.": r"encoder.down_blocks.\1.downsamplers.0.",
    r"\.nin_shortcut\.": ".conv_shortcut.",
    r"^decoder\.x_embedder\.": "decoder.proj_in.",
    r"\.attn\.to_out\.(?!0)": ".attn.to_out.0.",
    r"\.ff\.w2\.": ".ff.net.2.",
}


def transformer_rule(config: Any, is_interleaved: bool) -> Rule:
    def rule(name: str, rows: Tensor) -> dict[str, Tensor]:
        if name == "adaln_t_table":
            return {pruned.TABLE: rows}
        order = "interleaved" if is_interleaved else "stacked"
        return convert_minimax_h3_transformer_checkpoint_to_diffusers({name: rows}, config, qkv_layout=order)

    return rule


def vae_rule(config: Any) -> Rule:
    def rule(name: str, rows: Tensor) -> dict[str, Tensor]:
        for theirs, ours in _VAE_NAMES.items():
            name = re.sub(theirs, ours, name)
        if ".to_qkv." in name:  # head by head, in every packaging
            parts = rows.view(config["decoder_num_attention_heads"], 3, -1).unbind(1)
            return {
                name.replace("qkv", part): part_rows.flatten() for part, part_rows in zip("qkv", parts, strict=True)
            }
        if ".ff.w1." in name:
            return {name.replace("w1", "net.0.proj"): rows.roll(len(rows) // 2)}
        return {name: rows}

    return rule


def text_encoder_rule(name: str, rows: Tensor) -> dict[str, Tensor]:
    name = re.sub(r"^model\.(layers|embed_tokens)\.", r"model.language_model.\1.", name)
    return {re.sub(r"^visual\.", "model.visual.", name): rows}


class Place(NamedTuple):
    name: str
    rows: Tensor | slice


def places_of(name: str, shape: tuple[int, ...], rule: Rule) -> dict[str, Place]:
    """Where each of our tensors is in a stored one."""
    try:
        found = rule(name, torch.arange(shape[0] if shape else 1))
    except (RuntimeError, ValueError):
        raise InputError(f"{name} has shape {shape}, which does not fit this model's heads or halves") from None
    places = {}
    for ours, rows in found.items():
        first = int(rows[0]) if len(rows) else 0
        is_a_run = rows.equal(torch.arange(first, first + len(rows)))
        places[ours] = Place(name, slice(first, first + len(rows)) if is_a_run else rows)
    return places


def take_rows(rows: Tensor | slice, values: Tensor) -> Tensor:
    if isinstance(rows, slice):
        return values[rows] if values.ndim else values
    return values.index_select(0, rows.to(values.device))


class Renamed:
    def __init__(self, source: TensorSource, rule: Rule) -> None:
        self._source = source
        self._places: dict[str, Place] = {}
        for name, shape in source.shapes.items():
            self._places |= places_of(name, shape, rule)
        self.shapes, self.formats = {}, {}
        for ours, (name, rows) in self._places.items():
            shape = source.shapes[name]
            self.shapes[ours] = shape and (rows.stop - rows.start if isinstance(rows, slice) else len(rows), *shape[1:])
            if name in source.formats:
                self.formats[ours] = source.formats[name]

    def read(
        self, groups: Sequence[Wanted], device: torch.device, readers: Group = ALONE
    ) -> Iterator[dict[str, Weight]]:
        stored = [{self._places[ours].name: dtype for ours, dtype in group.items()} for group in groups]
        arriving = self._source.read(stored, device, readers)
        for group in groups:
            yield self._ours(group, next(arriving))

    def read_rows(self, name: str, rows: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
        """Only for a tensor whose rows the rule leaves in order."""
        return self._source.read_rows(self._places[name].name, rows, dtype, device)

    def _ours(self, group: Wanted, stored: Mapping[str, Weight]) -> dict[str, Weight]:
        def taken(name: str, rows: Tensor | slice) -> Weight:
            weight = stored[name]
            return (
                weight.with_rows(partial(take_rows, rows)) if isinstance(weight, Quantized) else take_rows(rows, weight)
            )

        return {ours: taken(*self._places[ours]) for ours in group}
