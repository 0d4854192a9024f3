"""ComfyUI's quantised layers, as a source in which each is one weight."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any

import torch
from torch import Tensor

from h3run.errors import InputError
from h3run.model.weights.quantized import NVFP4, NVFP4_BLOCK, Format, Quantized, Weight, rotation_matrix
from h3run.model.weights.shards import Shards
from h3run.model.weights.tensors import Wanted
from h3run.parallel.group import ALONE, Group
from h3run.routing.kernels import FP8

_CODES = {"int8_tensorwise": torch.int8, "float8_e4m3fn": FP8, "nvfp4": NVFP4}
_MARK = "comfy_quant"
_SCALES = ("weight_scale", "weight_scale_2", "pre_quant_scale")
_UNUSED = (_MARK, "input_scale")  # the FP8 matmul finds a scale for each row of its input
_DEFAULT_GROUP = 256
_CPU = torch.device("cpu")


class QuantizedShards:
    """Shards with quantised layers. Making one checks every layer's format."""

    def __init__(self, shards: Shards) -> None:
        self._shards = shards
        self.formats = {f"{layer}.weight": self._format(layer, options) for layer, options in self._options().items()}
        further = {name.removesuffix("weight") + part for name in self.formats for part in (*_SCALES, *_UNUSED)}
        self.shapes = {name: shape for name, shape in shards.shapes.items() if name not in further}
        for name, shape in self.shapes.items():
            if name in self.formats and self.formats[name].codes == NVFP4:
                self.shapes[name] = (shape[0], 2 * shape[1])
            elif name.endswith(".weight") and name not in self.formats and shards.dtype(name).itemsize == 1:
                raise InputError(f"{shards.path(name)} has {name} in 8 bits, but does not say in which format")

    def read(
        self, groups: Sequence[Wanted], device: torch.device, readers: Group = ALONE
    ) -> Iterator[dict[str, Weight]]:
        stored = [
            {part: kind for item in group.items() for part, kind in self._stored(*item).items()} for group in groups
        ]
        with closing(self._shards.read(stored, device, readers)) as arriving:
            for group in groups:
                yield self._assembled(group, next(arriving))

    def read_rows(self, name: str, rows: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
        if name not in self.formats:
            return self._shards.read_rows(name, rows, dtype, device)
        wanted = self._stored(name, dtype)
        codes = self._shards.read_rows(name, rows, wanted.pop(name), device)
        [scales] = self._shards.read([wanted], device)
        # The codes' own rows are chosen already, so an empty column stands in for them.
        whole = self._quantized(name, dtype, scales | {name: codes.new_empty(self.shapes[name][0], 0)})
        return whole.with_rows(lambda values: values[rows])._replace(weight=codes).expanded(dtype)

    def _assembled(self, group: Wanted, stored: Mapping[str, Tensor]) -> dict[str, Weight]:
        return {
            name: self._quantized(name, dtype, stored) if name in self.formats else stored[name]
            for name, dtype in group.items()
        }

    def _stored(self, name: str, dtype: torch.dtype) -> dict[str, torch.dtype]:
        if name not in self.formats:
            return {name: dtype}
        names = [name, *(name.removesuffix("weight") + scale for scale in _SCALES)]
        return {part: self._shards.dtype(part) for part in names if part in self._shards.shapes}

    def _quantized(self, name: str, dtype: torch.dtype, stored: Mapping[str, Tensor]) -> Quantized:
        codes, form = stored[name].view(self.formats[name].codes), self.formats[name]
        scale, second_scale, input_scale = (stored.get(name.removesuffix("weight") + part) for part in _SCALES)
        block_scale = None
        if form.codes == NVFP4:
            block_scale, scale = _unswizzled(scale, *self.shapes[name]), second_scale
        assert scale is not None
        rotation = rotation_matrix(form.rotation, dtype, codes.device) if form.rotation else None
        row_scale = scale.float().reshape(-1, 1).expand(len(codes), 1).contiguous()
        return Quantized(codes, row_scale, block_scale, rotation, input_scale)

    def _options(self) -> dict[str, Any]:
        """Each layer's quantisation options, from the header or from a tensor of JSON beside the weight."""
        shards = self._shards
        marks = {name: torch.uint8 for name in shards.shapes if name.endswith(f".{_MARK}")}
        try:
            layers = json.loads(shards.metadata.get("_quantization_metadata", "{}")).get("layers", {})
            for name, text in next(shards.read([marks], _CPU)).items():
                layers[name.removesuffix(f".{_MARK}")] = json.loads(text.numpy().tobytes())
            return {layer: options.get("params", {}) | options for layer, options in layers.items()}
        except (ValueError, TypeError, AttributeError) as error:
            raise InputError(
                f"{shards.paths[0]} has a description of its quantisation that cannot be read: {error}"
            ) from None

    def _format(self, layer: str, options: Mapping[str, Any]) -> Format:
        shapes, weight, name = self._shards.shapes, f"{layer}.weight", options.get("format")
        where = f"{self._shards.path(weight) if weight in shapes else self._shards.paths[0]}: {layer}"
        if name not in list(_CODES):
            raise InputError(f"{where} has the format {name!r:.60}, and h3run reads only {', '.join(_CODES)}")
        group = options.get("convrot_groupsize", _DEFAULT_GROUP) if options.get("convrot") else 0
        full_precision = bool(options.get("full_precision_matrix_mult"))
        form = Format(_CODES[name], group, f"{layer}.pre_quant_scale" in shapes, full_precision)
        if len(shapes.get(weight, ())) != 2 or self._shards.dtype(weight) not in (form.codes, torch.uint8):
            raise InputError(f"{where} is said to be {name}, but has no matrix of such codes")

        outputs, inputs = shapes[weight][0], shapes[weight][1] * (2 if form.codes == NVFP4 else 1)
        sizes: dict[str, tuple[int, ...]] = {"weight_scale": (1, outputs)}
        if form.codes == NVFP4:
            sizes = {"weight_scale": (math.prod(_tiles(outputs, inputs)) * 512,), "weight_scale_2": (1,)}
        for scale, valid in (sizes | ({"pre_quant_scale": (inputs,)} if form.scales_input else {})).items():
            if math.prod(shapes.get(f"{layer}.{scale}", (0,))) not in valid:
                raise InputError(f"{where} has no {scale} that fits its {outputs} outputs and {inputs} inputs")
        if group and (group not in [4**power for power in range(1, 7)] or inputs % group):
            raise InputError(
                f"{where} is rotated in groups of {group!r:.20}, which is no power of 4 that divides {inputs}"
            )
        return form


def _tiles(outputs: int, inputs: int) -> tuple[int, int]:
    return math.ceil(outputs / 128), math.ceil(inputs / (4 * NVFP4_BLOCK))


def _unswizzled(scales: Any, outputs: int, inputs: int) -> Tensor:
    """NVFP4's block scales by row. A file has them in tiles of 128 rows by 4 blocks, each as [32, 4, 4]."""
    down, across = _tiles(outputs, inputs)
    rows = scales.view(torch.uint8).view(down, across, 32, 4, 4).permute(0, 3, 2, 1, 4).reshape(down * 128, across * 4)
    return rows[:outputs, : inputs // NVFP4_BLOCK].contiguous().view(FP8)
