"""The LoRA, from upstream's names and row order to diffusers' layers."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from h3run.errors import InputError
from h3run.model.tensors import TensorSource


@dataclass(frozen=True)
class Adapter:
    """A layer's weight is W + up · down."""

    down: Tensor
    up: Tensor


class Lora:
    """Checked against a transformer: every tensor has a layer of the right shape."""

    def __init__(self, source: TensorSource, transformer: Any) -> None:
        self._source = source
        self._heads = transformer.config.num_attention_heads
        self._layers: dict[str, str] = {}
        self.rank = 0
        unplaced = dict(source.shapes)
        for ours, theirs, inputs, outputs in lora_layers(transformer):
            names = tensor_names(theirs)
            down, up = (unplaced.pop(name, None) for name in names)
            if down is None and up is None:
                continue
            if down is None or up is None:
                raise InputError(f"the LoRA lacks {names[down is not None]}, the other half of {names[down is None]}")
            if len(down) != 2 or (down[1], up) != (inputs, (outputs, down[0])):
                raise InputError(
                    f"the LoRA's {names[0]} {down} and {names[1]} {up} do not fit this model's layer of {inputs} "
                    f"inputs and {outputs} outputs. Give the model's own LoRA as `checkpoint`, or none"
                )
            self._layers[ours] = theirs
            self.rank = max(self.rank, down[0])
        if unplaced:
            raise InputError(
                f"the LoRA's tensor {min(unplaced)} has no layer in this model ({len(unplaced)} have none)"
            )
        if not self._layers:
            raise InputError("the LoRA file has no tensors")

    def adapter(self, layer: str, device: torch.device, dtype: torch.dtype) -> Adapter | None:
        if layer not in self._layers:
            return None
        names = tensor_names(self._layers[layer])
        tensors = next(self._source.read([dict.fromkeys(names, dtype)], device))
        down, up = (tensors[name] for name in names)
        if layer.endswith("to_qkv"):
            # Upstream's rows are [heads, (q, k, v), dim]; ours are [(q, k, v), heads, dim].
            up = up.unflatten(0, (self._heads, 3, -1)).transpose(0, 1).flatten(0, 2)
        return Adapter(down, up)


def tensor_names(layer: str) -> tuple[str, str]:
    return f"{layer}.lora_A.default.weight", f"{layer}.lora_B.default.weight"


def lora_layers(transformer: Any) -> Iterator[tuple[str, str, int, int]]:
    """Each layer that a LoRA may change: our name, upstream's name, its inputs and its outputs."""
    config = transformer.config
    hidden, inner = config.hidden_size, config.num_attention_heads * config.attention_head_dim
    for ours, theirs, count in (
        ("transformer_blocks", "blocks", config.num_layers),
        ("token_refiner.refiner_blocks", "token_refiner.blocks", config.num_refiner_layers),
    ):
        for index in range(count):
            yield f"{ours}.{index}.attn.to_qkv", f"{theirs}.{index}.attn.qkv_proj", hidden, 3 * inner
            yield f"{ours}.{index}.attn.to_out.0", f"{theirs}.{index}.attn.out_proj", inner, hidden
