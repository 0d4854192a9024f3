"""Qwen3-VL, streamed: its 50 GB pass through the device one layer at a time."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from h3run.loader.blueprint import TEXT_LAYER_PREFIX
from h3run.loader.folder import TEXT_LAYERS
from h3run.loader.hardware import Hardware
from h3run.loader.shards import TensorSource, fill
from h3run.progress import Progress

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
        self._model, self._source, self._hardware = empty_model, source, hardware
        self._layer = empty_model.language_model.layers[0]
        empty_model.language_model.layers[0] = _Entrance()

    def encode(self, inputs: Sequence[Mapping[str, Tensor]], progress: Progress) -> list[Tensor]:
        """Each text's hidden state, [tokens, dim]. Texts are never batched: padding would change their results."""
        device, dtype = self._hardware.device, self._hardware.dtype
        progress("encode text", 0, TEXT_LAYERS)
        ids = torch.cat([text["input_ids"][0] for text in inputs]).unique()
        words = _Words(ids.to(device), self._source.read_rows(_VOCABULARY, ids, dtype, device))
        self._model.language_model.embed_tokens = words
        try:
            fill(self._model, self._source, device, dtype, "model.")
            texts = [_Text(self._model, {name: value.to(device) for name, value in text.items()}) for text in inputs]
        finally:
            _empty(self._model)
        for index in range(TEXT_LAYERS):
            try:
                fill(self._layer, self._source, device, dtype, TEXT_LAYER_PREFIX.format(index))
                for text in texts:
                    text.pass_through(self._layer, index)
            finally:
                _empty(self._layer)
            progress("encode text", index + 1, TEXT_LAYERS)
        return [text.hidden[0] for text in texts]


def _empty(module: nn.Module) -> None:
    """Drop the weights, and keep the computed buffers."""
    empty = {name: torch.empty_like(tensor, device="meta") for name, tensor in module.state_dict().items()}
    module.load_state_dict(empty, assign=True)
