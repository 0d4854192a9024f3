"""Attention that obeys a route table: the plain masked path for any table, and a tuned one for Single-Egress."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from h3run import internals
from h3run.parallel.group import ALONE, Group, shares_of
from h3run.routing.exchange import to_own_heads, to_own_rows
from h3run.routing.kernels import FP8_FORM_OF, KERNELS, MASKED, heads_to_fp8, plain_attention, small_kernel
from h3run.routing.layout import Layout
from h3run.routing.merge import MERGES, PLAIN, Reads
from h3run.routing.patch import RouteTable

TUNED_TABLE = RouteTable.model_validate(
    {
        "static": {"static": "all", "clause": "none", "video": "all"},
        "clause": {"static": "all", "clause": "own", "video": "own"},
        "video": {"static": "all", "clause": "own", "video": "all"},
    }
)
_MASK_ELEMENTS = 2**26  # the plain path builds no more of the mask than this at a time

_routes_by_address: WeakValueDictionary[int, "Routes"] = WeakValueDictionary()


class Routes:
    """A route table at one layout, with rows in the engine's order. Each block gets it as its `attention_mask`."""

    def __init__(
        self, layout: Layout, table: RouteTable, device: torch.device, merge: str = PLAIN, group: Group = ALONE
    ) -> None:
        self.group, self._rank, self._processes = group, group.rank, group.size
        self.static_rows, self.dense_rows = layout.static_rows, layout.dense_rows
        self.row_groups = torch.from_numpy(layout.engine_groups()).to(device)
        internals.mark_dynamic(self.row_groups, 0)
        self.allowed = torch.from_numpy(layout.allowed(table)).to(device)
        self._merge = MERGES[merge]

        rows = [range(*bounds) for bounds in pairwise(accumulate(layout.group_sizes, initial=0))]
        video, clauses = (
            [span for span, group in zip(rows, layout.groups, strict=True) if group.kind == kind]
            for kind in ("video", "clause")
        )
        own_slot = [(video, clauses), (clauses, video), (clauses, clauses)] if clauses else []
        self.own_slot_reads = [Reads(readers, keys, device) for readers, keys in own_slot]

        # A compiled block sees only this tensor, so it can neither recompile for a layout nor keep an old one.
        # It is on the device: given one in RAM, the compiler would take the attention's output for unaligned.
        self.handle = torch.zeros(1, device=device)
        _routes_by_address[self.handle.data_ptr()] = self

    def attend(self, q: Tensor, k: Tensor, v: Tensor, kernel: str, spare_columns: int = 0) -> Tensor:
        """[rows, heads, dim] three times, to [rows, heads · dim + spare_columns]. Only the masked path has gradients.

        The rows are this process's own. The spare columns are left for the next layer to fill.
        """
        (rows, heads, _), is_compiling = q.shape, torch.compiler.is_compiling()
        if self._processes > 1:
            all_rows, own_heads = len(self.row_groups), len(shares_of(heads, self._processes)[self._rank])
            q, k, v = (
                _exchange_by_handle(q, k, v, self.handle, all_rows, own_heads)
                if is_compiling
                else to_own_heads(self.group, q, k, v, all_rows)
            ).unbind(1)
        # Quantize outside both operators, to be compiled, and after the exchange, since a head's scale needs every row.
        fp8_inputs = _fp8_inputs(q, k, v, kernel)
        if is_compiling:
            return _attend_by_handle(q, k, v, fp8_inputs, self.handle, kernel, rows, heads, spare_columns)
        return self.attend_own_heads(q, k, v, fp8_inputs, kernel, heads, spare_columns)

    def attend_own_heads(
        self, q: Tensor, k: Tensor, v: Tensor, fp8_inputs: Sequence[Tensor], kernel: str, heads: int, spare_columns: int
    ) -> Tensor:
        """From every row of this process's heads, to its own rows of all the `heads`."""
        if self._processes == 1:
            return self._attend_all_rows(q, k, v, fp8_inputs, kernel, spare_columns)
        attended = self._attend_all_rows(q, k, v, fp8_inputs, kernel, 0) if q.shape[1] else q.flatten(1)
        return to_own_rows(self.group, attended, heads, q.shape[2], spare_columns)

    def _attend_all_rows(
        self, q: Tensor, k: Tensor, v: Tensor, fp8_inputs: Sequence[Tensor], kernel: str, spare_columns: int
    ) -> Tensor:
        wide = q.new_empty(len(q), q[0].numel() + spare_columns)
        out = wide[:, : q[0].numel()].view(q.shape)
        if kernel == MASKED:
            self._masked(out, q, k, v)
        else:
            dense = [values[: self.dense_rows] for values in fp8_inputs[:3] or (q, k, v)]
            self._finish_dense(out, *KERNELS[kernel](*dense, *fp8_inputs[3:]), q, k, v)
        return wide

    def _masked(self, out: Tensor, q: Tensor, k: Tensor, v: Tensor) -> None:
        key_masks = self.allowed[:, self.row_groups]
        readers = max(1, _MASK_ELEMENTS // len(k))
        for first in range(0, len(q), readers):
            rows = slice(first, first + readers)
            out[rows] = plain_attention(q[rows], k, v, key_masks[self.row_groups[rows]])

    def _finish_dense(self, out: Tensor, dense_out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor) -> None:
        """Add to the dense attention all that the clauses read, and all that reads the clauses."""
        if not self.own_slot_reads:
            out.copy_(dense_out)
            return
        static, dense = self.static_rows, self.dense_rows
        out[:static] = dense_out[:static]
        out[dense:], clause_lse = small_kernel(q.device)(q[dense:], k[:static], v[:static])
        lse = torch.cat([lse, clause_lse]).contiguous()
        # The video's rows are nearly all of them, and reach `out` through their merge with no copy of their own.
        for reads, so_far in zip(self.own_slot_reads, (dense_out.contiguous(), out, out), strict=True):
            self._merge(reads, out, so_far, lse, q, k, v)


def _fp8_inputs(q: Tensor, k: Tensor, v: Tensor, kernel: str) -> list[Tensor]:
    if kernel not in FP8_FORM_OF.values() or not q.shape[1]:  # with few heads, a process may have none
        return []
    rounded, scales = zip(*map(heads_to_fp8, (q, k, v)), strict=True)
    return [*rounded, *scales]


def strided_as_in_a_block(values: Tensor) -> Tensor:
    """A block's q and k are tensors of their own, but its v is a view into the matmul that made all three."""
    fused = values.new_empty(len(values), 3, *values.shape[1:])
    return fused[:, 2].copy_(values)


@torch.library.custom_op("h3run::exchange", mutates_args=())
def _exchange_by_handle(q: Tensor, k: Tensor, v: Tensor, handle: Tensor, all_rows: int, own_heads: int) -> Tensor:
    return to_own_heads(_routes_by_address[handle.data_ptr()].group, q, k, v, all_rows)


@torch.library.custom_op("h3run::attend", mutates_args=())
def _attend_by_handle(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    fp8_inputs: Sequence[Tensor],
    handle: Tensor,
    kernel: str,
    own_rows: int,
    heads: int,
    spare_columns: int,
) -> Tensor:
    return _routes_by_address[handle.data_ptr()].attend_own_heads(q, k, v, fp8_inputs, kernel, heads, spare_columns)


@_exchange_by_handle.register_fake
def _exchanged_shape(q: Tensor, k: Tensor, v: Tensor, handle: Tensor, all_rows: int, own_heads: int) -> Tensor:
    return q.new_empty(all_rows, 3, own_heads, q.shape[2])


@_attend_by_handle.register_fake
def _attended_shape(q: Tensor, *others: Any) -> Tensor:
    *_, own_rows, heads, spare_columns = others
    return q.new_empty(own_rows, heads * q.shape[2] + spare_columns)
