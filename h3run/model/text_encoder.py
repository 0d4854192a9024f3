"""Qwen3-VL. Its 50 GB pass through the device one layer at a time, unless several cards can keep them."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from h3run.loader.folder import TEXT_LAYERS
from h3run.model.blueprint import TEXT_LAYER_PREFIX
from h3run.model.hardware import Hardware
from h3run.model.tensors import Filler, TensorSource, Turns, assign, empty, held_bytes
from h3run.progress import Progress
from h3run.routing.kernels import without_cudnn_attention

_VOCABULARY = "model.language_model.embed_tokens.weight"


class _Words(nn.Module):
    """Stands where the vocabulary's 1.5 GB were, with only the rows of `ids`, which are sorted."""

    def __init__(self, ids: Tensor, rows: Tensor) -> None:
        super().__init__()
        self._ids, self._rows = ids, rows

    def forward(self, ids: Tensor) -> Tensor:
        return self._rows[torch.searchsorted(self._ids, ids)]


class _Entrance(nn.Module):
    """Stands where the layers were, and keeps what transformers would have given them."""

    def forward(self, hidden: Tensor, **arguments: Any) -> Tensor:
        self.received = hidden.clone(), arguments
        return hidden


class _Text:
    """One text on its way through the layers."""

    def __init__(self, model: Any, inputs: Mapping[str, Tensor]) -> None:
        given: dict[str, Any] = {}
        language_model = model.language_model
        with language_model.register_forward_pre_hook(lambda _, __, named: given.update(named), with_kwargs=True):
            (model if "pixel_values" in inputs else language_model)(**inputs, use_cache=False)
        self.hidden, self.arguments = language_model.layers[0].received
        self.image_rows = given.get("visual_pos_masks")
        self.image_features = given.get("deepstack_visual_embeds") or []

    def pass_through(self, layer: nn.Module, index: int) -> None:
        self.hidden = layer(self.hidden, **self.arguments)
        if index < len(self.image_features):
            self.hidden[self.image_rows] += self.image_features[index].to(self.hidden.dtype)


class TextEncoder:
    """Each process of a group has a run of the layers. The lead also has all that comes before them."""

    def __init__(self, empty_model: Any, source: TensorSource, hardware: Hardware) -> None:
        self._model, self._filler = empty_model, Filler(source, hardware.device, hardware.dtype)
        self.device, self.group = hardware.device, hardware.group
        self._layer = empty_model.language_model.layers[0]
        empty_model.language_model.layers[0] = _Entrance()
        self._own = self.group.share(TEXT_LAYERS)
        self._stays = False
        self._kept: list[nn.Module] = []

    @property
    def device_bytes(self) -> int:
        return held_bytes([self._model, *self._kept])

    def place(self, stays: bool) -> None:
        """If it stays, it is read for the first text and not again."""
        self._stays = stays
        if not stays:
            self._kept = []
            empty(self._model)

    def encode(self, inputs: Sequence[Mapping[str, Tensor]], progress: Progress) -> list[Tensor]:
        """Each of the lead's texts' hidden state, [tokens, dim]. None is batched: padding would change its result."""
        group = self.group
        progress("encode text", 0, len(self._own))
        with without_cudnn_attention(), closing(self._own_layers()) as layers:
            texts = group.from_lead(self._enter(inputs) if group.is_lead else [], self.device)
            for owner in range(group.size):
                for done, layer in enumerate(layers if owner == group.rank else ()):
                    for text in texts:
                        text.pass_through(layer, self._own[done])
                    progress("encode text", done + 1, len(self._own))
                for text in texts:
                    text.hidden = group.spread(text.hidden.contiguous(), owner)
        return [text.hidden[0] for text in texts]

    def _own_layers(self) -> Turns:
        """Those that stay are read now, by all the processes at once."""
        prefixes = [TEXT_LAYER_PREFIX.format(index) for index in self._own]
        if not self._stays:
            return self._filler.each_in_turn(self._layer, prefixes)
        for weights in self._filler.read(list(self._layer.state_dict()), prefixes[len(self._kept) :]):
            assign(layer := deepcopy(self._layer).eval(), weights)
            self._kept.append(layer)
        return (layer for layer in self._kept)

    def _enter(self, inputs: Sequence[Mapping[str, Tensor]]) -> list[_Text]:
        """Through the vocabulary and the vision tower, up to the first layer."""
        filler, device = self._filler, self.device
        ids = torch.cat([text["input_ids"][0] for text in inputs]).unique()
        words = _Words(ids.to(device), filler.source.read_rows(_VOCABULARY, ids, filler.dtype, device))
        self._model.language_model.embed_tokens = words
        try:
            if any(weight.is_meta for weight in self._model.parameters()):
                filler.fill(self._model, "model.")
            return [_Text(self._model, {name: value.to(device) for name, value in text.items()}) for text in inputs]
        finally:
            self.place(self._stays)
