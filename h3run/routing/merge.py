"""Let some rows read some more keys, by merging into a finished attention through its log-sum-exp."""

from collections.abc import Sequence

import torch
from torch import Tensor

from h3run.routing.kernels import small_kernel


class Reads:
    """Pairs of row ranges: the readers of each pair also read its keys. No reader is in two pairs."""

    def __init__(self, readers: Sequence[range], keys: Sequence[range], device: torch.device) -> None:
        self.bounds = [(rows.start, rows.stop, read.start, read.stop) for rows, read in zip(readers, keys, strict=True)]
        self.bounds_on_device = torch.tensor(self.bounds, dtype=torch.int64, device=device)
        self.most_readers = max(map(len, readers))

    def merge_into(self, out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor) -> None:
        """Update `out` [rows, heads, dim] and `lse` [rows, heads] in place."""
        if out.is_cuda:
            from h3run.routing.merge_triton import merge_on_gpu

            merge_on_gpu(out, lse, q, k, v, self.bounds_on_device, self.most_readers)
            return
        for first, end, first_key, end_key in self.bounds:
            more, more_lse = small_kernel(out.device)(q[first:end], k[first_key:end_key], v[first_key:end_key])
            share = torch.sigmoid(more_lse - lse[first:end])
            out[first:end] = torch.lerp(out[first:end].float(), more.float(), share[..., None])
            lse[first:end] = torch.logaddexp(lse[first:end], more_lse)
