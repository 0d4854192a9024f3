"""Let some rows read some more keys, by merging into a finished attention through its log-sum-exp."""

from collections.abc import Sequence

import torch
from torch import Tensor


class Reads:
    """Pairs of row ranges: the readers of each pair also read its keys. No reader is in two pairs."""

    def __init__(self, readers: Sequence[range], keys: Sequence[range], device: torch.device) -> None:
        bounds = [(rows.start, rows.stop, read.start, read.stop) for rows, read in zip(readers, keys, strict=True)]
        self.bounds = torch.tensor(bounds, dtype=torch.int64, device=device)
        self.most_readers = max(map(len, readers))

    def merge_into(self, out: Tensor, so_far: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor) -> None:
        """Take the readers' rows from `so_far` to `out`, which may be one tensor, and update `lse` [rows, heads]."""
        if out.is_cuda:
            from h3run.routing.merge_triton import merge_on_gpu

            merge_on_gpu(out, so_far, lse, q, k, v, self.bounds, self.most_readers)
            return
        # All pairs as one padded batch, [pairs, heads, rows, dim].
        readers, is_reader = _padded(self.bounds[:, :2])
        keys, is_key = _padded(self.bounds[:, 2:])
        bias = torch.where(is_key, 0, -torch.inf).to(q.dtype)[:, None, None]
        more, more_lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            q[readers].transpose(1, 2), k[keys].transpose(1, 2), v[keys].transpose(1, 2), attn_mask=bias
        )
        rows, more, more_lse = readers[is_reader], more.transpose(1, 2)[is_reader], more_lse.transpose(1, 2)[is_reader]
        share = torch.sigmoid(more_lse - lse[rows])
        out[rows] = torch.lerp(so_far[rows].float(), more.float(), share[..., None]).to(out.dtype)
        lse[rows] = torch.logaddexp(lse[rows], more_lse)


def _padded(bounds: Tensor) -> tuple[Tensor, Tensor]:
    """Each range's rows, with the last repeated up to the longest range's length, and which of them are its own."""
    first, end = bounds.split(1, dim=1)
    rows = first + torch.arange(int((end - first).max()))
    return rows.minimum(end - 1), rows < end
