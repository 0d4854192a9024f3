"""Outside attention a process has its own rows of every head, and inside it every row of its own heads."""

import torch
from torch import Tensor

from h3run.parallel.group import Group


def to_own_heads(group: Group, q: Tensor, k: Tensor, v: Tensor, all_rows: int) -> Tensor:
    """Three times [own rows, heads, dim] to [rows, 3, own heads, dim]"""
    rows, heads, dim = q.shape
    head_shares = group.shares(heads)
    sending, own_heads = [rows * 3 * len(share) * dim for share in head_shares], len(head_shares[group.rank])
    packed = q.new_empty(sum(sending))
    for part, share in zip(packed.split(sending), head_shares, strict=True):
        theirs = [values[:, share.start : share.stop] for values in (q, k, v)]
        torch.stack(theirs, 1, out=part.view(rows, 3, len(share), dim))
    receiving = [len(share) * 3 * own_heads * dim for share in group.shares(all_rows)]
    return group.exchange(packed, sending, receiving).view(all_rows, 3, own_heads, dim)


def to_own_rows(group: Group, attended: Tensor, heads: int, dim: int, spare_columns: int) -> Tensor:
    """[rows, own heads · dim] to [own rows, heads · dim + spare_columns]"""
    row_shares, widths = group.shares(len(attended)), [len(share) * dim for share in group.shares(heads)]
    rows = len(row_shares[group.rank])
    sending, receiving = [len(share) * attended.shape[1] for share in row_shares], [rows * width for width in widths]
    parts = group.exchange(attended.flatten(), sending, receiving).split(receiving)
    columns = [part.view(rows, width) for part, width in zip(parts, widths, strict=True)]
    return torch.cat([*columns, attended.new_empty(rows, spare_columns)], 1)
