"""The patch, applied to diffusers' transformer: its attention processor, and the split refiner."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from h3run.routing.attention import Routes
from h3run.routing.kernels import MASKED, plain_attention
from h3run.routing.patch import Rules

Rotary = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class RoutedProcessor:
    """The patch's attention processor. The layout comes with each call. It needs q, k and v fused as `to_qkv`."""

    kernel: str

    def __call__(
        self, attn: Any, hidden_states: Tensor, rotary_emb: Rotary | None = None, attention_mask: Routes | None = None
    ) -> Tensor:
        q, k, v = attn.to_qkv(hidden_states[0]).unflatten(-1, (3, -1, attn.head_dim)).unbind(1)  # [rows, heads, dim]
        q, k = attn.norm_q(q), attn.norm_k(k)
        if rotary_emb is not None:
            q, k = _rotate(q, *rotary_emb), _rotate(k, *rotary_emb)
        spare_columns = getattr(attn.to_out[0], "spare_columns", 0)
        return attn.to_out[0](self.attend(q, k, v, attention_mask, spare_columns))[None]

    def attend(self, q: Tensor, k: Tensor, v: Tensor, routes: Routes | None, spare_columns: int = 0) -> Tensor:
        """The refiner's blocks have no routes: they are kept apart by what they are given."""
        if routes is None:
            return plain_attention(q, k, v).flatten(1)
        return routes.attend(q, k, v, self.kernel, spare_columns)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """One formula for all channels, those past the tables turning by zero. So it compiles into the norm's kernel."""
    turned, channels = cos.shape[-1], torch.arange(x.shape[-1], device=x.device)
    half, rest = turned // 2, (0, x.shape[-1] - turned)
    cos, sin = pad(cos.to(x.dtype), rest, value=1)[:, None], pad(sin.to(x.dtype), rest)[:, None]
    partners = x.gather(-1, ((channels + half) % turned).expand_as(x))
    return x * cos + partners * torch.where(channels < half, -sin, sin)


def apply_patch(transformer: Any, kernels: Sequence[str]) -> None:
    """Install the routed processor. `kernels` names each block's attention kernel."""
    processors = dict.fromkeys(transformer.attn_processors, RoutedProcessor(MASKED))
    for index, kernel in enumerate(kernels):
        processors[f"transformer_blocks.{index}.attn.processor"] = RoutedProcessor(kernel)
    transformer.set_attn_processor(processors)


def refine(transformer: Any, texts: Sequence[Tensor], rules: Rules) -> list[Tensor]:
    """The head's and clauses' embeddings, each [rows, text dim], as rows of the sequence."""

    def refined(text: Tensor) -> Tensor:
        return transformer.token_refiner(transformer.context_embedder(text[None]))[0]

    if rules.refiner == "together":
        return list(refined(torch.cat(list(texts))).split([len(text) for text in texts]))
    distinct = {text: refined(text) for text in dict.fromkeys(texts)}  # tensors hash by identity
    return [distinct[text] for text in texts]
