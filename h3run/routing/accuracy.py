"""How far an attention kernel and a merge are from the textbook formula, at a pass's own length and strides."""

import math

import torch
from torch import Tensor

from h3run.routing.attention import Routes, strided_as_in_a_block
from h3run.routing.layout import Layout

_READERS_OF_A_KIND = 64
_SHARED_QUERY = 2.0


class AttentionTrial:
    """Random inputs on which each fault shows. The probe cannot do this: with q = k = 0 it sees no scale."""

    def __init__(
        self, layout: Layout, routes: Routes, heads: int, dim: int, dtype: torch.dtype, is_split: bool, key_mean: float
    ) -> None:
        """`key_mean` shows a kernel that takes the mean off the keys, and does not correct its log-sum-exp."""
        device = routes.handle.device
        generator = torch.Generator(device).manual_seed(0)
        q, k, v = (torch.randn(layout.rows, heads, dim, dtype=dtype, device=device, generator=generator) for _ in "qkv")
        k += key_mean
        if layout.clause_rows:
            # A slot's own clause gets about half of its attention. With its usual share, a wrong merge would not show.
            lead = math.log(layout.dense_rows / max(layout.clause_rows))
            q[..., 0] = _SHARED_QUERY
            k[layout.dense_rows :, :, 0] += lead * dim**0.5 / _SHARED_QUERY
        # Channels with a mean show an accumulator that loses precision. Those without show all else.
        v[..., dim // 2 :] += 1
        v[..., 0] = 0  # the probe has such channels, on which a kernel may divide by zero
        # Between processes, all three arrive in one tensor.
        self._inputs = torch.stack([q, k, v], 1).unbind(1) if is_split else (q, k, strided_as_in_a_block(v))

        kinds = (0, layout.static_rows), (layout.static_rows, layout.dense_rows), (layout.dense_rows, layout.rows)
        self._readers = torch.stack(
            [torch.linspace(first, end - 1, _READERS_OF_A_KIND).long() for first, end in kinds if end > first]
        ).to(device)
        self._expected = self._textbook(routes)

    def errors(self, routes: Routes, kernel: str) -> tuple[float, float]:
        """The relative error of the worst kind of row: in the channels with no mean, and in those with one."""
        q, k, v = self._inputs
        seen = routes.attend(q, k, v, kernel)[self._readers].view_as(self._expected)
        off, size = (
            values.unflatten(-1, (2, -1)).square().sum((1, 2, 4)).sqrt()  # [kinds, halves]
            for values in (seen - self._expected, self._expected)
        )
        without_mean, with_mean = (off / size).amax(0).tolist()
        return without_mean, with_mean

    def _textbook(self, routes: Routes) -> Tensor:
        """[kinds, readers, heads, dim], in float32."""
        allowed = routes.allowed[routes.row_groups[self._readers]][..., routes.row_groups]
        heads = []
        for q, k, v in zip(*(values.unbind(1) for values in self._inputs), strict=True):
            scores = q[self._readers].float() @ k.float().T * q.shape[-1] ** -0.5
            heads.append(scores.masked_fill(~allowed, -torch.inf).softmax(-1) @ v.float())
        return torch.stack(heads, 2)
