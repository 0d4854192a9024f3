"""`mini`'s video decoder, set by construction: a linear map from latents to patches, and two blocks against seams.

In the first block each patch reads the right edge of the patch to its left, and is tilted to meet it. The second does
the same with the patch above. The attention goes by position alone, and a SwiGLU gate shuts at the picture's border.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, silu

CHANNELS, PATCH, PATCH_FRAMES = 24, 16, 4
_WIDTH = 208  # one head: its logits reach only the root of this, and must single out a neighbour
_EDGE_VALUES = 41
CONFIG: dict[str, Any] = {
    "decoder_num_layers": 2,
    "decoder_num_attention_heads": 1,
    "decoder_attention_head_dim": _WIDTH,
    "decoder_ffn_mult": 0.2,  # as many units as edge values
    "decoder_rope_dim_ratio": 0.985,  # all but four channels turn
    "decoder_rope_theta": 0.2,  # below 1, for frequencies as fine as the patches
}

# The residual stream: the latents, then each block's (neighbour's edge, border flag, step to that edge), and these.
_ZERO, _IS_PATCH, _IS_REGISTER = -5, slice(-4, -2), slice(-2, None)
# Every token carries this beside its negative, so a norm only divides by a constant.
_LARGE = torch.tensor([1000.0, -1000.0])
_OVERHANG = 0.5  # pixels by which two patches are extrapolated, to where they must meet
_RIDGE = 1e-4
_REGISTER_SHARE = 0.04  # of the query's squared length
_FLAG, _OPEN_GATE, _GATE_SLOPE = 500.0, 2.9, 0.7  # small enough for fp16, whatever share the registers get


@torch.no_grad()
def set_decoder(vae: Any, to_patches: Tensor, mean: Tensor, clips: Tensor) -> None:
    """`to_patches` is [(frame, 16, 16, colour), channels], and `clips` are typical inputs of the decoder."""
    decoder = vae.decoder
    for name, parameter in (*vae.post_quant_conv.named_parameters(), *decoder.named_parameters()):
        is_norm = "norm" in name and name.endswith("weight")
        parameter.fill_(_LARGE.norm() / _WIDTH**0.5 if is_norm else float("scale" in name))
    vae.post_quant_conv.weight[..., 0, 0, 0] = decoder.proj_in.weight[:CHANNELS] = torch.eye(CHANNELS)
    decoder.proj_in.bias[_IS_PATCH] = decoder.register_tokens[..., _IS_REGISTER] = _LARGE

    # What each channel of the stream paints, and last, what is always there.
    paint = torch.zeros(PATCH_FRAMES, PATCH, PATCH, 3, _WIDTH + 1)
    paint.view(-1, _WIDTH + 1)[:, [*range(CHANNELS), -1]] = torch.cat([to_patches, mean[:, None]], 1)
    for index, (block, axis) in enumerate(zip(decoder.transformer_blocks, (2, 1), strict=True)):
        _attend_to_the_patch_before(block.attn, decoder.rope.inv_freq, clips.shape[2:], axis)
        _close_seam(decoder, block, paint, axis, CHANNELS + index * (2 * _EDGE_VALUES + 1), clips)

    weights = paint.movedim(3, 0).flatten(0, 3)
    decoder.proj_out.weight[:], decoder.proj_out.bias[:] = weights[:, :-1], weights[:, -1]
    decoder.proj_out.weight[:, _ZERO] = -weights[:, :-1].sum(1)  # puts back the mean that LayerNorm takes out


def linear_part(vae: Any) -> tuple[Tensor, Tensor]:
    """The `to_patches` and `mean` that a decoder was set from."""
    layer = vae.decoder.proj_out
    weight, bias = (it.detach().unflatten(0, (3, -1)).transpose(0, 1).flatten(0, 1) for it in layer.parameters())
    return weight[:, :CHANNELS], bias


def _attend_to_the_patch_before(attention: Any, frequencies: Tensor, clip: torch.Size, axis: int) -> None:
    """The registers get a fixed logit, so at the border, where there is no such patch, their share is far larger."""
    wanted = torch.eye(3)[axis]
    turns = 2 * torch.pi * frequencies * 2 / torch.tensor(clip)[:, None]  # [axes, frequencies], from patch to patch
    misses = [torch.arange(1 - size, size) - offset for size, offset in zip(clip, wanted, strict=True)]
    strengths = _sharpest_spectrum(turns, misses, peak=math.sqrt(_WIDTH * (1 - _REGISTER_SHARE)))

    turned, angles = 2 * strengths.numel(), (wanted[:, None] * turns).flatten()
    amplitudes = strengths.flatten().sqrt()
    query = torch.cat([amplitudes * angles.cos(), -amplitudes * angles.sin()])
    attention.to_q.bias[:turned], attention.to_q.bias[-1] = (1 - _REGISTER_SHARE) ** 0.5 * query, _REGISTER_SHARE**0.5
    attention.to_q.bias.mul_(_WIDTH**0.5)
    attention.to_k.weight[: turned // 2, _IS_PATCH.start] = amplitudes
    attention.to_k.weight[-1, _IS_REGISTER.start] = 1


@torch.enable_grad()
def _sharpest_spectrum(turns: Tensor, misses: list[Tensor], peak: float) -> Tensor:
    """The share of the logit for each axis and frequency that leaves the least attention on other patches."""
    logits = torch.zeros_like(turns, requires_grad=True)
    drops = [(miss[miss != 0, None] * turn).cos() - 1 for miss, turn in zip(misses, turns, strict=True)]
    optimizer = torch.optim.Adam([logits], lr=0.1)
    for _ in range(300):
        strengths = logits.flatten().softmax(0).view_as(turns)
        leaks = torch.cat([peak * drop @ strength for drop, strength in zip(drops, strengths, strict=True)])
        optimizer.zero_grad()
        (2 * leaks).logsumexp(0).backward()
        optimizer.step()
    return strengths.detach()


def _close_seam(decoder: Any, block: Any, paint: Tensor, axis: int, first: int, clips: Tensor) -> None:
    """The block writes to the stream's channels from `first` on, and `paint` gains what they paint."""
    count, across = _EDGE_VALUES, paint.movedim(axis, 0)
    read, flag, step = slice(first, first + count), first + count, slice(first + count + 1, first + 2 * count + 1)
    near, far = (across[outer].lerp(across[inner], -_OVERHANG).flatten(0, 2) for outer, inner in ((0, 1), (-1, -2)))
    basis = torch.linalg.svd(torch.cat([near[:, :-1], far[:, :-1]], 1), full_matrices=False).U[:, :count]
    near, far = basis.T @ near, basis.T @ far

    values, out = block.attn.to_v.weight, block.attn.to_out[0].weight
    values[:count], values[count, _IS_REGISTER.start] = far[:, :-1], _FLAG / _LARGE[0]
    out[read, :count], out[flag, count] = torch.eye(count), 1

    # Some attention strays to other patches, so the step is fitted to what the block really reads.
    stream = pad(_feed_forward_input(decoder, block, clips), (0, 1), value=1).movedim(axis + 1, 0)
    before, own = stream[:-1].flatten(0, 3).double(), stream[1:].flatten(0, 3).double()
    known = own[:, [*range(flag), -1]]
    gram = known.T @ known + _RIDGE * len(known) * torch.eye(flag + 1)
    fitted = torch.linalg.solve(gram, known.T @ (before @ far.double().T - own @ near.double().T)).T

    units = block.ff.net[0].proj
    units.weight[:count, :flag], units.bias[:count] = fitted[:, :-1], fitted[:, -1]
    units.weight[count:, flag], units.bias[count:] = -_GATE_SLOPE / own[:, flag].mean(), _OPEN_GATE + _GATE_SLOPE
    block.ff.net[2].weight[step] = torch.eye(count) / silu(torch.tensor(_OPEN_GATE))

    ramp = (1 - torch.arange(PATCH) / PATCH) ** 3
    ramp /= ramp[0].lerp(ramp[1], -_OVERHANG)
    across[..., step] = (ramp[:, None, None] * basis).unflatten(1, across.shape[1:4])


def _feed_forward_input(decoder: Any, block: Any, clips: Tensor) -> Tensor:
    """[clips, slots, y, x, width]"""
    seen: list[Tensor] = []
    with block.ff.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        decoder(clips)
    return seen[0][:, : clips.shape[2:].numel()].unflatten(1, clips.shape[2:])
