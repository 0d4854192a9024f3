"""The merge as one launch. Row counts are data, so a new timeline compiles nothing."""

import triton
import triton.language as tl
from torch import Tensor

TILE_ROWS = 32


def merge_on_gpu(
    out: Tensor, so_far: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, most_readers: int
) -> None:
    _, heads, dim = q.shape
    tensors = out, so_far, q, k, v
    if not lse.is_contiguous() or any(x.stride()[1:] != (dim, 1) for x in tensors):
        raise ValueError("each row's heads must lie together in memory")
    programs = (heads, triton.cdiv(most_readers, TILE_ROWS), len(bounds))
    strides = [x.stride(0) for x in tensors]
    merge_tile[programs](out, so_far, lse, q, k, v, bounds, *strides, HEADS=heads, DIM=dim, TILE=TILE_ROWS)


@triton.jit
def merge_tile(
    out: tl.tensor,
    so_far: tl.tensor,
    lse: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    bounds: tl.tensor,
    out_stride: tl.tensor,
    so_far_stride: tl.tensor,
    q_stride: tl.tensor,
    k_stride: tl.tensor,
    v_stride: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    head = tl.program_id(0)
    pair = bounds + 4 * tl.program_id(2)
    first = tl.load(pair) + tl.program_id(1) * TILE
    end = tl.load(pair + 1)
    if first < end:
        rows = first + tl.arange(0, TILE)
        is_reader = rows < end
        channels = (head * DIM + tl.arange(0, DIM))[None, :]
        lse_tile = lse + rows * HEADS + head

        # An online softmax that starts from the finished attention, as one key of weight 1 at score lse.
        queries = tl.load(q + rows[:, None] * q_stride + channels, mask=is_reader[:, None], other=0.0)
        so_far_tile = so_far + rows[:, None] * so_far_stride + channels
        total = tl.load(so_far_tile, mask=is_reader[:, None], other=0.0).to(tl.float32)
        peak = tl.load(lse_tile, mask=is_reader, other=0.0)
        weight = tl.full([TILE], 1.0, tl.float32)

        first_key = tl.load(pair + 2)
        end_key = tl.load(pair + 3)
        while first_key < end_key:
            key_rows = first_key + tl.arange(0, TILE)
            is_key = key_rows < end_key
            keys = tl.load(k + key_rows[:, None] * k_stride + channels, mask=is_key[:, None], other=0.0)
            values = tl.load(v + key_rows[:, None] * v_stride + channels, mask=is_key[:, None], other=0.0)
            scores = tl.where(is_key[None, :], tl.dot(queries, tl.trans(keys)) * (DIM**-0.5), -float("inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            fade = tl.exp(peak - new_peak)
            weights = tl.exp(scores - new_peak[:, None])
            total = total * fade[:, None] + tl.dot(weights.to(values.dtype), values)
            weight = weight * fade + tl.sum(weights, 1)
            peak = new_peak
            first_key += TILE

        out_tile = out + rows[:, None] * out_stride + channels
        tl.store(out_tile, (total / weight[:, None]).to(out.dtype.element_ty), mask=is_reader[:, None])
        tl.store(lse_tile, peak + tl.log(weight), mask=is_reader)
