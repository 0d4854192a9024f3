"""Qwen3-VL, streamed: its 50 GB pass through the device one layer at a time."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any

import torch
from torch import Tensor, nn

from h3run.loader.folder import TEXT_LAYERS
from h3run.model.blueprint import TEXT_LAYER_PREFIX
from h3run.model.hardware import Hardware
from h3run.model.tensors import Filler, TensorSource, empty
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
    def __init__(self, empty_model: Any, source: TensorSource, hardware: Hardware) -> None:
        self._model, self._filler = empty_model, Filler(source, hardware.device, hardware.dtype)
        self.device = hardware.device
        self._layer = empty_model.language_model.layers[0]
        empty_model.language_model.layers[0] = _Entrance()

    def encode(self, inputs: Sequence[Mapping[str, Tensor]], progress: Progress) -> list[Tensor]:
        """Each text's hidden state, [tokens, dim]. Texts are never batched: padding would change their results."""
        progress("encode text", 0, TEXT_LAYERS)
        prefixes = [TEXT_LAYER_PREFIX.format(index) for index in range(TEXT_LAYERS)]
        with without_cudnn_attention(), closing(self._filler.each_in_turn(self._layer, prefixes)) as layers:
            texts = self._enter(inputs)
            for index, layer in enumerate(layers):
                for text in texts:
                    text.pass_through(layer, index)
                progress("encode text", index + 1, TEXT_LAYERS)
        return [text.hidden[0] for text in texts]

    def _enter(self, inputs: Sequence[Mapping[str, Tensor]]) -> list[_Text]:
        """Through the vocabulary and the vision tower, up to the first layer."""
        filler, device = self._filler, self.device
        ids = torch.cat([text["input_ids"][0] for text in inputs]).unique()
        words = _Words(ids.to(device), filler.source.read_rows(_VOCABULARY, ids, filler.dtype, device))
        self._model.language_model.embed_tokens = words
        try:
            filler.fill(self._model, "model.")
            return [_Text(self._model, {name: value.to(device) for name, value in text.items()}) for text in inputs]
        finally:
            empty(self._model)
