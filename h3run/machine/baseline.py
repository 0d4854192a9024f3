"""Upstream's method, to measure against: diffusers' stock eager model, a general masked kernel, an unmerged LoRA."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

from h3run import internals
from h3run.model.model import Description
from h3run.model.modulation import AUDIO_TIME, FIRST_FRAME_TIME, VIDEO_TIME, timesteps
from h3run.model.sequence import Latents, audio_rows, video_rows
from h3run.model.text_encoder import TextEncoder
from h3run.model.tokens import Tokenizer, Tokens, clause_input
from h3run.model.vaes import encode_image
from h3run.model.weights.lora import Loras
from h3run.model.weights.tensors import Filler
from h3run.progress import silent

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]


class _Processor:
    attention: Attention

    def __call__(self, attn: Any, hidden: Tensor, rotary: Any = None, mask: None = None) -> Tensor:
        q, k, v = (layer(hidden).unflatten(-1, (attn.heads, -1)) for layer in (attn.to_q, attn.to_k, attn.to_v))
        q, k = attn.norm_q(q), attn.norm_k(k)
        if rotary is not None:
            q, k = internals.stock_rotation(q, *rotary), internals.stock_rotation(k, *rotary)
        return attn.to_out[0](self.attention(*(x.transpose(1, 2) for x in (q, k, v))).transpose(1, 2).flatten(2))


class Baseline:
    """Upstream's method. With `flex` it runs FlexAttention, and otherwise torch's attention with the whole mask."""

    def __init__(self, description: Description, branches: Sequence[Tokens], flex: bool) -> None:
        blueprint, sources, hardware = description.blueprint(), description.sources, description.hardware
        device, loras = hardware.device, Loras(description.loras, blueprint.transformer)
        self._hardware, self._rules, self._flex = hardware, description.rules, flex
        self._transformer, self._vae = blueprint.transformer, blueprint.vae

        encoder = TextEncoder(blueprint.text_encoder, sources["text_encoder"], hardware)
        head_input = Tokenizer(description.configs.folder).head_input
        texts = [encoder.encode([head_input(it), *map(clause_input, it.clauses)], silent) for it in branches]
        Filler(sources["vae"], device, torch.float32).fill(self._vae)
        self._first_frame = video_rows(encode_image(self._vae, branches[0].images[0]))
        self._vae.to("cpu")

        kept = internals.full_precision_parts(self._transformer)
        Filler(sources["transformer"], device, hardware.dtype, kept).fill(self._transformer)
        self._blocks, self._refiner = _Processor(), _Processor()
        self._transformer.set_attn_processor(self._blocks)
        for block in self._transformer.token_refiner.refiner_blocks:
            block.attn.set_processor(self._refiner)
        for name in loras.layers:
            if adapter := loras.adapter([name], device, hardware.dtype):
                self._transformer.get_submodule(name).register_forward_hook(adapter.add_to)
        self._branches = [self._prepare(branch, torch.cat(text)) for branch, text in zip(branches, texts, strict=True)]

    def first_step(self, noise: Latents) -> list[Tensor]:
        """Each branch's video velocity from pure noise, as rows."""
        video = torch.cat([self._first_frame, video_rows(noise.video)])[None]
        velocities = []
        for inputs, self._blocks.attention, self._refiner.attention in self._branches:  # noqa: B020
            output = self._transformer(video, audio_rows(noise.audio)[None], **inputs)
            velocities.append(output.sample[0, len(self._first_frame) :])
        return velocities

    def decoder(self) -> Callable[[Tensor], Tensor]:
        """Frees the transformer, and gives the stock decoder."""
        self._transformer.to("meta")
        self._vae.to(self._hardware.device)
        return torch.autocast(self._hardware.device.type, torch.float16, enabled=self._hardware.is_cuda)(
            self._vae.decode
        )

    def _prepare(self, tokens: Tokens, text: Tensor) -> tuple[dict[str, Tensor], Attention, Attention]:
        layout, device = tokens.layout, self._hardware.device
        counts = [layout.text_rows, layout.slot_rows, layout.audio_rows, layout.slots * layout.slot_rows]
        text_rows, first_rows, sound_rows, picture_rows = torch.arange(layout.rows).split(counts)
        times = torch.tensor([VIDEO_TIME, FIRST_FRAME_TIME, AUDIO_TIME, VIDEO_TIME])
        inputs = {
            "encoder_hidden_states": text[None],
            "timestep": timesteps(torch.ones(1), torch.ones(1))[0],
            "timestep_indices": times.repeat_interleave(torch.tensor(counts)),
            "token_tags": torch.from_numpy(layout.tags()),
            "position_ids": torch.from_numpy(layout.positions(self._rules)),
            "video_indices": torch.cat([first_rows, picture_rows]),
            "audio_indices": sound_rows,
            "text_indices": text_rows,
        }
        groups = torch.from_numpy(layout.upstream_groups()).to(device)
        allowed = torch.from_numpy(layout.allowed(self._rules.reads)).to(device)
        same_text = groups[: layout.text_rows, None] == groups[: layout.text_rows]
        attention: Attention
        if self._flex:

            def may_read(_batch: Tensor, _head: Tensor, reader: Tensor, key: Tensor) -> Tensor:
                return allowed[groups[reader], groups[key]]

            mask = create_block_mask(may_read, None, None, layout.rows, layout.rows, device)
            kernel = torch.compile(flex_attention, dynamic=False) if self._hardware.is_cuda else flex_attention
            attention = partial(kernel, block_mask=mask)
        else:
            attention = partial(scaled_dot_product_attention, attn_mask=allowed[groups][:, groups])
        on_device = {name: value.to(device) for name, value in inputs.items()}
        return on_device, attention, partial(scaled_dot_product_attention, attn_mask=same_text)
