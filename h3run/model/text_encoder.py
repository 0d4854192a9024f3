"""Qwen3-VL. The layers that fit stay on the device as they are stored. The rest pass through it one at a time."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any

import torch
from torch import Tensor, nn

from h3run.loader.folder import TEXT_LAYERS
from h3run.model.blueprint import TEXT_LAYER_PREFIX, VOCABULARY
from h3run.model.hardware import Hardware
from h3run.model.weights.quantized import Weight, dense, rows_of
from h3run.model.weights.tensors import Filler, TensorSource, Turns, empty, held_bytes, holding
from h3run.progress import Progress, Stage
from h3run.routing.kernels import without_cudnn_attention

_CPU = torch.device("cpu")


class _Words(nn.Module):
    """Replaces the 1.5 GB embedding table with only the rows of `ids`, which are sorted."""

    def __init__(self, ids: Tensor, rows: Tensor) -> None:
        super().__init__()
        self._ids, self._rows = ids, rows

    def forward(self, ids: Tensor) -> Tensor:
        return self._rows[torch.searchsorted(self._ids, ids)]


class _Entrance(nn.Module):
    """Replaces the layers, and records the inputs that transformers gives them."""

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
    """Each process of a group runs a range of the layers. The lead also runs the vocabulary and vision tower."""

    def __init__(self, empty_model: Any, source: TensorSource, hardware: Hardware) -> None:
        self._model, self._filler = empty_model, Filler(source, hardware.device, hardware.dtype)
        self.device, self.group = hardware.device, hardware.group
        self._layer = empty_model.language_model.layers[0].eval()
        empty_model.language_model.layers[0] = _Entrance()
        self._own = self.group.share(TEXT_LAYERS)
        self._layers_to_keep, self._keeps_vocabulary = 0, False
        self._kept: list[dict[str, Weight]] = []  # the first of its own layers
        self._vocabulary: Weight | None = None  # in RAM

    @property
    def device_bytes(self) -> int:
        return held_bytes([self._model]) + sum(weight.nbytes for layer in self._kept for weight in layer.values())

    @property
    def ram_bytes(self) -> int:
        return 0 if self._vocabulary is None else self._vocabulary.nbytes

    def place(self, layers: int, keeps_vocabulary: bool) -> None:
        """Choose what stays loaded between texts. It is read with the next text."""
        self._layers_to_keep, self._keeps_vocabulary = layers, keeps_vocabulary
        del self._kept[layers:]
        if not layers:
            empty(self._model)
        if not keeps_vocabulary:
            self._vocabulary = None

    def encode(self, inputs: Sequence[Mapping[str, Tensor]], progress: Progress) -> list[Tensor]:
        """The hidden state of each of the lead's texts, [tokens, dim]. Unbatched: padding would change the result."""
        group = self.group
        self._read_layers_to_keep(progress)
        progress(Stage.ENCODE_TEXT, 0, len(self._own))
        with without_cudnn_attention(), closing(self._own_layers()) as layers:
            texts = group.from_lead(self._enter(inputs) if group.is_lead else [], self.device)
            for owner in range(group.size):
                for done, layer in enumerate(layers if owner == group.rank else ()):
                    for text in texts:
                        text.pass_through(layer, self._own[done])
                    progress(Stage.ENCODE_TEXT, done + 1, len(self._own))
                for text in texts:
                    text.hidden = group.broadcast(text.hidden.contiguous(), owner)
        return [text.hidden[0] for text in texts]

    def _read_layers_to_keep(self, progress: Progress) -> None:
        """Read the layers that stay. All processes do so at once here, whereas they encode in turn."""
        prefixes = [TEXT_LAYER_PREFIX.format(index) for index in self._own[len(self._kept) : self._layers_to_keep]]
        for done, weights in enumerate(self._filler.read_as_stored(list(self._layer.state_dict()), prefixes), 1):
            self._kept.append(weights)
            progress(Stage.LOAD_TEXT_ENCODER, done, len(prefixes))

    def _own_layers(self) -> Turns:
        for weights in self._kept:
            with holding(self._layer, {name: dense(weight, self._filler.dtype) for name, weight in weights.items()}):
                yield self._layer
        prefixes = [TEXT_LAYER_PREFIX.format(index) for index in self._own[len(self._kept) :]]
        yield from self._filler.each_in_turn(self._layer, prefixes)

    def _word_rows(self, ids: Tensor) -> Tensor:
        """The tokens' embeddings. Always on the CPU, so that quantized rows expand to the same bits, kept or not."""
        source, dtype = self._filler.source, self._filler.dtype
        if not self._keeps_vocabulary:
            return source.read_rows(VOCABULARY, ids, dtype, _CPU)
        if self._vocabulary is None:
            [read] = source.read([{VOCABULARY: dtype}], _CPU)
            self._vocabulary = read[VOCABULARY]
        return rows_of(self._vocabulary, ids, dtype)

    def _enter(self, inputs: Sequence[Mapping[str, Tensor]]) -> list[_Text]:
        """Take each text through the vocabulary and the vision tower, up to the first layer."""
        filler, device = self._filler, self.device
        ids = torch.cat([text["input_ids"][0] for text in inputs]).unique()
        words = _Words(ids.to(device), self._word_rows(ids).to(device))
        self._model.language_model.embed_tokens = words
        try:
            if any(weight.is_meta for weight in self._model.parameters()):
                filler.fill(self._model, "model.")
            return [_Text(self._model, {name: value.to(device) for name, value in text.items()}) for text in inputs]
        finally:
            self.place(self._layers_to_keep, self._keeps_vocabulary)
