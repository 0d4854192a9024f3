"""Attention that obeys a route table: the plain masked path for any table, and a tuned one for Single-Egress."""

from itertools import accumulate, count, pairwise
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from h3run.routing.kernels import KERNELS, MASKED, small_kernel
from h3run.routing.layout import Layout
from h3run.routing.merge import Reads
from h3run.routing.patch import Reaches, RouteTable

_TUNED_TABLE = RouteTable(
    static=Reaches(static="all", clause="none", video="all"),
    clause=Reaches(static="all", clause="own", video="own"),
    video=Reaches(static="all", clause="own", video="all"),
)
_MASK_ELEMENTS = 2**26  # the plain path builds no more of the mask than this at a time

_handles = count()
_routes_by_handle: WeakValueDictionary[int, "Routes"] = WeakValueDictionary()


def kernel_for(table: RouteTable, dense_kernel: str) -> str:
    return dense_kernel if table == _TUNED_TABLE else MASKED


class Routes:
    """A route table at one layout, with rows in the engine's order. Each block gets it as its `attention_mask`."""

    def __init__(self, layout: Layout, table: RouteTable, device: torch.device) -> None:
        self.static_rows, self.dense_rows = layout.static_rows, layout.dense_rows
        self.row_groups = torch.from_numpy(layout.engine_groups()).to(device)
        self.allowed = torch.from_numpy(layout.allowed(table)).to(device)

        rows = [range(*bounds) for bounds in pairwise(accumulate(layout.group_sizes, initial=0))]
        video, clauses = (
            [span for span, group in zip(rows, layout.groups, strict=True) if group.kind == kind]
            for kind in ("video", "clause")
        )
        own_slot = [(video, clauses), (clauses, video), (clauses, clauses)] if clauses else []
        self.own_slot_reads = [Reads(readers, keys, device) for readers, keys in own_slot]

        # A compiled block sees only this number, so it can neither recompile for a layout nor keep an old one.
        self.handle = torch.tensor([next(_handles)], device="cpu")
        _routes_by_handle[int(self.handle)] = self

    def attend(self, q: Tensor, k: Tensor, v: Tensor, kernel: str) -> Tensor:
        """All are [rows, heads, dim]. Only the masked path has gradients."""
        if torch.compiler.is_compiling():
            return _attend_by_handle(q, k, v, self.handle, kernel)
        return self._masked(q, k, v) if kernel == MASKED else self._tuned(q, k, v, kernel)

    def _masked(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        key_masks = self.allowed[:, self.row_groups]
        readers = max(1, _MASK_ELEMENTS // len(k))
        parts = zip(q.split(readers), self.row_groups.split(readers), strict=True)
        return torch.cat([plain_attention(part, k, v, key_masks[groups]) for part, groups in parts])

    def _tuned(self, q: Tensor, k: Tensor, v: Tensor, kernel: str) -> Tensor:
        static, dense = self.static_rows, self.dense_rows
        dense_out, lse = KERNELS[kernel](q[:dense], k[:dense], v[:dense])
        if not self.own_slot_reads:
            return dense_out
        out = q.new_empty(q.shape)
        out[:static] = dense_out[:static]
        out[dense:], clause_lse = small_kernel(q.device)(q[dense:], k[:static], v[:static])
        lse = torch.cat([lse, clause_lse]).contiguous()
        # The video's rows are nearly all of them, and reach `out` through their merge with no copy of their own.
        for reads, so_far in zip(self.own_slot_reads, (dense_out.contiguous(), out, out), strict=True):
            reads.merge_into(out, so_far, lse, q, k, v)
        return out


def plain_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    return scaled_dot_product_attention(q, k, v, mask)[0].transpose(0, 1)


@torch.library.custom_op("h3run::attend", mutates_args=())
def _attend_by_handle(q: Tensor, k: Tensor, v: Tensor, handle: Tensor, kernel: str) -> Tensor:
    return _routes_by_handle[int(handle)].attend(q, k, v, kernel).contiguous()


@_attend_by_handle.register_fake
def _attended_shape(q: Tensor, k: Tensor, v: Tensor, handle: Tensor, kernel: str) -> Tensor:
    return q.new_empty(q.shape)
