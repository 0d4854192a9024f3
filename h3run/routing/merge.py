"""Let some rows read some more keys, by merging into a finished attention through its log-sum-exp."""

from collections.abc import Callable, Sequence
from importlib.util import find_spec

import torch
from torch import Tensor

from h3run import internals
from h3run.routing.kernels import small_kernel

PLAIN = "plain"


class Reads:
    """Pairs of row ranges: the readers of each pair also read its keys. No reader is in two pairs."""

    def __init__(self, readers: Sequence[range], keys: Sequence[range], device: torch.device) -> None:
        self.pairs = [(rows.start, rows.stop, read.start, read.stop) for rows, read in zip(readers, keys, strict=True)]
        self.bounds = torch.tensor(self.pairs, dtype=torch.int64, device=device)
        self.most_readers = max(map(len, readers))


Merge = Callable[[Reads, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor], None]
"""Takes the readers' rows from `so_far` to `out`, which may be one tensor, and updates `lse` [rows, heads]."""


def _plain(reads: Reads, out: Tensor, so_far: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor) -> None:
    for first, end, first_key, end_key in reads.pairs:
        rows, keys = slice(first, end), slice(first_key, end_key)
        _blend(out, so_far, lse, rows, *small_kernel(q.device)(q[rows], k[keys], v[keys]))


def _batched(reads: Reads, out: Tensor, so_far: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor) -> None:
    """For a CPU: all pairs as one padded batch, [pairs, heads, rows, dim]."""
    readers, is_reader = _padded(reads.bounds[:, :2])
    keys, is_key = _padded(reads.bounds[:, 2:])
    bias = torch.where(is_key, 0, -torch.inf).to(q.dtype)[:, None, None]
    more, more_lse = internals.cpu_attention(
        q[readers].transpose(1, 2), k[keys].transpose(1, 2), v[keys].transpose(1, 2), attn_mask=bias
    )
    _blend(out, so_far, lse, readers[is_reader], more.transpose(1, 2)[is_reader], more_lse.transpose(1, 2)[is_reader])


def _triton(reads: Reads, out: Tensor, so_far: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor) -> None:
    from h3run.routing.merge_triton import merge_on_gpu

    merge_on_gpu(out, so_far, lse, q, k, v, reads.bounds, reads.most_readers)


MERGES: dict[str, Merge] = {"triton": _triton, "batched": _batched, PLAIN: _plain}


def merges(device: torch.device) -> list[str]:
    """The merges that this device should be able to run, the fastest first."""
    if device.type == "cpu":
        return ["batched", PLAIN]
    return ["triton", PLAIN] if find_spec("triton") else [PLAIN]


def _blend(out: Tensor, so_far: Tensor, lse: Tensor, rows: Tensor | slice, more: Tensor, more_lse: Tensor) -> None:
    share = torch.sigmoid(more_lse - lse[rows])
    out[rows] = torch.lerp(so_far[rows].float(), more.float(), share[..., None]).to(out.dtype)
    lse[rows] = torch.logaddexp(lse[rows], more_lse)


def _padded(bounds: Tensor) -> tuple[Tensor, Tensor]:
    """Each range's rows, with the last repeated up to the longest range's length, and which of them are its own."""
    first, end = bounds.split(1, dim=1)
    rows = first + torch.arange(int((end - first).max()))
    return rows.minimum(end - 1), rows < end
