"""The transformer's forward pass over diffusers' blocks, with all that is the same at every step done once."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from h3run import internals
from h3run.model.compiling import EAGER, RunBlock, transformer_block
from h3run.model.modulation import AUDIO_TIME, FIRST_FRAME_LINE, VIDEO_TIME
from h3run.parallel.group import ALONE, Group
from h3run.routing.attention import Routes
from h3run.routing.layout import Layout
from h3run.routing.merge import PLAIN
from h3run.routing.patch import Rules
from h3run.routing.processor import refine


class Latents(NamedTuple):
    video: Tensor  # [1, channels, slots, height, width]
    audio: Tensor  # [2, channels, steps]


def video_rows(latents: Tensor) -> Tensor:
    """[1, channels, slots, height, width] to [(slot, y, x), (channel, 2, 2)]"""
    _, channels, slots, height, width = latents.shape
    patches = latents.reshape(channels, slots, height // 2, 2, width // 2, 2)
    return patches.permute(1, 2, 4, 0, 3, 5).reshape(-1, channels * 4)


def audio_rows(latents: Tensor) -> Tensor:
    """[2, channels, steps] to [(2, step), channels]"""
    return latents.transpose(1, 2).flatten(0, 1)


def _video_latents(rows: Tensor, shape: torch.Size) -> Tensor:
    _, channels, slots, height, width = shape
    return rows.view(slots, height // 2, width // 2, channels, 2, 2).permute(3, 0, 1, 4, 2, 5).reshape(shape)


class RowInputs:
    """A block's inputs for this process's rows, whose order is head | images | audio | video | clauses."""

    def __init__(
        self, transformer: Any, layout: Layout, rules: Rules, device: torch.device, merge: str, group: Group
    ) -> None:
        order, own = layout.engine_order(), group.own(layout.rows)
        self.routes = Routes(layout, rules.reads, device, merge, group)
        self._rotary = transformer.rope(torch.from_numpy(layout.positions(rules)[order][own]).to(device))
        lines = torch.from_numpy(layout.tags()[order])
        lines[layout.head_rows : layout.head_rows + layout.image_rows] = FIRST_FRAME_LINE
        self._lines = lines[own].to(device)
        for per_row in (*self._rotary, self._lines):
            internals.mark_dynamic(per_row, 0)

    def through(self, run: RunBlock, block: nn.Module, hidden: Tensor, table: Tensor) -> Tensor:
        internals.mark_dynamic(hidden, 1)
        return run(block, hidden, table, self._lines, self._rotary, self.routes)


class Branch:
    """One guidance branch of one pass. `merge` and `form` name the merge and the form of the blocks that run."""

    def __init__(
        self,
        transformer: Any,
        layout: Layout,
        texts: Sequence[Tensor],
        images: Tensor,  # the latents of the first frame and of any last frame, one slot each
        rules: Rules,
        merge: str = PLAIN,
        form: str = EAGER,
        group: Group = ALONE,
    ) -> None:
        self.transformer, self.layout, self._run = transformer, layout, transformer_block(form)
        self.rows, self._group = RowInputs(transformer, layout, rules, images.device, merge, group), group
        head, *clauses = refine(transformer, texts, rules)
        before = torch.cat([head, transformer.proj_in(video_rows(images)).to(head.dtype)])

        # Each process's part of each kind of row, counted within that kind.
        edges = 0, len(before), layout.static_rows, layout.dense_rows, layout.rows
        befores, self._audios, self._videos, clause_parts = (
            [_within(share, start, end) for share in group.shares(layout.rows)] for start, end in pairwise(edges)
        )
        self._before = before[befores[group.rank]]
        self._clauses = torch.cat([head[:0], *clauses])[clause_parts[group.rank]]
        counts = torch.tensor([_length(self._audios[group.rank]), _length(self._videos[group.rank])])
        self._output_times = torch.tensor([AUDIO_TIME, VIDEO_TIME]).repeat_interleave(counts).to(images.device)

    def velocity(
        self, latents: Latents, blocks: Iterable[nn.Module], tables: Tensor, embedded_times: Tensor
    ) -> Latents:
        """`tables` [blocks, lines, 6 · hidden] and `embedded_times` [3, dim] are this step's."""
        transformer, group, dtype = self.transformer, self._group, self._before.dtype
        audio = transformer.audio_proj_in(audio_rows(latents.audio)[self._audios[group.rank]]).to(dtype)
        video = transformer.proj_in(video_rows(latents.video)[self._videos[group.rank]]).to(dtype)
        hidden = torch.cat([self._before, audio, video, self._clauses])[None]  # [1, own rows, hidden]
        del video

        for block, table in zip(blocks, tables, strict=True):
            hidden = self.rows.through(self._run, block, hidden, table)

        generated = hidden[0, len(self._before) :][: len(self._output_times)]
        generated = transformer.norm_out(generated, embedded_times, self._output_times).float()
        video = transformer.proj_out(generated[len(audio) :])
        audio = transformer.audio_proj_out(generated[: len(audio)])
        audio = group.all_gather(audio, list(map(_length, self._audios)))
        video = group.all_gather(video, list(map(_length, self._videos)))
        return Latents(
            _video_latents(video, latents.video.shape), audio.unflatten(0, (len(latents.audio), -1)).transpose(1, 2)
        )


def _within(rows: range, start: int, end: int) -> slice:
    """The rows that lie from `start` to `end`, counted from `start`."""
    return slice(*(min(max(edge, start), end) - start for edge in (rows.start, rows.stop)))


def _length(rows: slice) -> int:
    return rows.stop - rows.start
