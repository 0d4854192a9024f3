"""ComfyUI's pruned transformer. Its time embedding is a table a few values wide, which AdaLN takes with no SiLU."""

from typing import Any

import torch
from torch import Tensor, nn

TABLE = "time_embedder.table"


class _TimeTable(nn.Module):
    def __init__(self, rows: int, width: int) -> None:
        super().__init__()
        self.table = nn.Parameter(torch.empty(rows, width))

    def forward(self, times: Tensor) -> Tensor:
        places = times.clamp(0, 1) * (len(self.table) - 1)
        below = places.long().clamp(max=len(self.table) - 2)
        return torch.lerp(self.table[below], self.table[below + 1], (places - below)[:, None])


class _Modulation(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.linear, self._hidden = nn.Linear(width, 3 * 6 * hidden), hidden

    def forward(self, embedded_times: Tensor) -> tuple[Tensor, ...]:
        return self.linear(embedded_times).view(-1, 6 * self._hidden).chunk(6, dim=-1)


class _NormOut(nn.Module):
    def __init__(self, width: int, norm: nn.RMSNorm) -> None:
        super().__init__()
        self.norm, self.linear = norm, nn.Linear(width, 2 * norm.normalized_shape[0])

    def forward(self, hidden: Tensor, embedded_times: Tensor, time_of_row: Tensor) -> Tensor:
        shift, scale = self.linear(embedded_times).to(hidden.dtype).chunk(2, dim=-1)
        return self.norm(hidden) * (1 + scale[time_of_row]) + shift[time_of_row]


def prune(transformer: Any, rows: int, width: int) -> None:
    """Change an empty stock transformer, for a table of this shape."""
    transformer.time_proj, transformer.time_embedder = nn.Identity(), _TimeTable(rows, width)
    transformer.norm_out = _NormOut(width, transformer.norm_out.norm)
    for block in transformer.transformer_blocks:
        block.adaln_proj = _Modulation(width, transformer.config.hidden_size)


def is_pruned(transformer: Any) -> bool:
    return isinstance(transformer.time_embedder, _TimeTable)
