"""A block's matrix products: q, k and v fused, the LoRA unmerged, and FP8 if asked."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad

from h3run.loader.lora import Adapter, Lora
from h3run.routing.kernels import to_fp8

_RANK_MULTIPLE = 64  # keeps rows of the widened matrices aligned to 128 bytes


def padded_rank(rank: int) -> int:
    return rank + -rank % _RANK_MULTIPLE


class Projection(nn.Module):
    """x·Wᵀ + (x·Aᵀ)·Bᵀ as one product, [x, x·Aᵀ]·[W, B]ᵀ. Merging B·A into W would round much of it away."""

    def __init__(self, weight: Tensor, adapter: Adapter | None, fp8: bool) -> None:
        super().__init__()
        down = scale = None
        if adapter:
            spare = padded_rank(len(adapter.down)) - len(adapter.down)
            down = pad(adapter.down, (0, 0, 0, spare))
            weight = torch.cat([weight, pad(adapter.up, (0, spare))], 1)
        if fp8:
            weight, scale = to_fp8(weight, (1,))
        self.weight = nn.Parameter(weight, requires_grad=False)
        self.down = None if down is None else nn.Parameter(down, requires_grad=False)
        self.scale = None if scale is None else nn.Parameter(scale, requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        if self.down is not None:
            x = torch.cat([x, linear(x, self.down)], -1)
        if self.scale is None:
            return linear(x, self.weight)
        rows, row_scale = to_fp8(x.flatten(0, -2), (1,))
        if x.device.type == "cpu":  # FP8's rounding without its speed
            product = (linear(rows.float(), self.weight.float()) * row_scale * self.scale.T).to(x.dtype)
        else:
            product = torch._scaled_mm(
                rows, self.weight.T, row_scale, self.scale.T, out_dtype=x.dtype, use_fast_accum=True
            )
        return product.unflatten(0, x.shape[:-1])


def install_projections(block: Any, name: str, lora: Lora | None, fp8: bool) -> None:
    """Replace the linear layers of a transformer or refiner block."""

    def projection(layer: str, *parts: nn.Linear) -> Projection:
        weight = torch.cat([part.weight.detach() for part in parts])
        adapter = lora.adapter(f"{name}.{layer}", weight.device, weight.dtype) if lora else None
        return Projection(weight, adapter, fp8)

    attn, feed_forward = block.attn, block.ff.net
    attn.to_qkv = projection("attn.to_qkv", attn.to_q, attn.to_k, attn.to_v)
    del attn.to_q, attn.to_k, attn.to_v
    attn.to_out[0] = projection("attn.to_out.0", attn.to_out[0])
    feed_forward[0].proj = projection("ff.net.0.proj", feed_forward[0].proj)
    feed_forward[2] = projection("ff.net.2", feed_forward[2])
