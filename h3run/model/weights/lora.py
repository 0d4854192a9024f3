"""LoRAs in any trainer's names and row order, as terms to add to diffusers' layers."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from h3run.documents import errors_in
from h3run.errors import InputError
from h3run.model.weights.pruned import is_pruned
from h3run.model.weights.quantized import dense
from h3run.model.weights.renaming import Place, places_of, take_rows, transformer_rule
from h3run.model.weights.tensors import TensorSource

_TENSOR = re.compile(
    r"(?:(?:model\.)?diffusion_model\.|transformer\.|base_model\.model\.)?(?P<layer>.+)\."
    r"(?:(?P<down>lora_A|lora[_.]down)|(?P<up>lora_B|lora[_.]up)|(?P<alpha>(?:lora_)?alpha$))"
    r"(?P<default>\.default)?(?:\.weight)?"
)
_KOHYA = "lora_unet_"  # kohya's names have every dot as an underscore
_NAMES_WITH_UNDERSCORES = (
    *("token_refiner", "final_layer", "time_embedder", "proj_in", "proj_out", "video_out", "audio_out"),
    *("qkv_proj", "out_proj", "adaln_proj", "condition_proj", "video_patch_proj", "audio_patch_proj"),
)
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class LoraSource:
    name: str
    tensors: TensorSource
    strength: float = 1.0
    header: Mapping[str, str] = field(default_factory=dict)


class Adapter(NamedTuple):
    """A layer's weight is W + up · down."""

    down: Tensor
    up: Tensor

    def add_to(self, layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        """A forward hook that adds the LoRA's term to a layer's output."""
        return output + linear(linear(inputs[0], self.down), self.up)


@dataclass(frozen=True, eq=False)
class _Pair:
    """A file's down and up matrices. `up` may have the rows of several of our layers."""

    source: LoraSource
    down: str
    up: str
    rank: int
    scale: float
    is_stacked_qkv: bool


class Loras:
    """A run's LoRAs, checked against a stock transformer: every tensor needs a linear layer of the right shape."""

    def __init__(self, sources: Sequence[LoraSource], transformer: Any) -> None:
        self._config, self._is_pruned = transformer.config, is_pruned(transformer)
        self._shapes = {name: it.weight.shape for name, it in transformer.named_modules() if isinstance(it, nn.Linear)}
        self._terms: dict[str, list[tuple[_Pair, Place]]] = defaultdict(list)
        for source in sources:
            with errors_in(f"the LoRA {source.name}"):
                self._add(source)

    @property
    def layers(self) -> list[str]:
        return list(self._terms)

    def rank(self, layers: Sequence[str]) -> int:
        return sum(pair.rank for pair in self._pairs(layers))

    def adapter(self, layers: Sequence[str], device: torch.device, dtype: torch.dtype) -> Adapter | None:
        """One adapter for all the LoRAs, on layers that share an input and whose outputs are concatenated."""
        downs, ups = [], []
        for pair in self._pairs(layers):
            [read] = pair.source.tensors.read([{pair.down: dtype, pair.up: torch.float32}], device)
            up, rows = dense(read[pair.up], torch.float32) * pair.scale, []
            for layer in layers:
                place = dict(self._terms.get(layer, ())).get(pair)
                rows.append(take_rows(place.rows, up) if place else up.new_zeros(self._shapes[layer][0], pair.rank))
            downs.append(dense(read[pair.down], dtype))
            ups.append(torch.cat(rows).to(dtype))
        return Adapter(torch.cat(downs), torch.cat(ups, 1)) if downs else None

    def refuse_renamed(self, original: Callable[[], TensorSource | None]) -> None:
        """H3-World's LoRA, given ComfyUI's names with its rows left as they were, would load cleanly and be wrong."""
        layer = "transformer_blocks.0.attn.to_q"
        suspects = [pair for pair in self._pairs([layer]) if pair.is_stacked_qkv]
        name = tensor_names("blocks.0.attn.qkv_proj")[1]
        if suspects and (reference := original()) and name in reference.shapes:
            for pair in suspects:
                ours, theirs = _read(pair.source.tensors, pair.up), _read(reference, name)
                if ours.shape == theirs.shape and (ours - theirs).norm() < 0.01 * theirs.norm():
                    raise InputError(
                        f"the LoRA {pair.source.name} is H3-World's under other names. Those mean that q, k and v are "
                        "stacked, but its rows still go head by head. Leave it out: the original is used by default"
                    )

    def _pairs(self, layers: Sequence[str]) -> list[_Pair]:
        return list(dict.fromkeys(pair for layer in layers for pair, _ in self._terms.get(layer, ())))

    def _add(self, source: LoraSource) -> None:
        by_layer: dict[str, dict[str, str]] = defaultdict(dict)
        has_default = False
        for name in sorted(source.tensors.shapes):
            if not (match := _TENSOR.fullmatch(name)):
                raise InputError(
                    f"its tensor {name} is not a LoRA's down, up or alpha, so it has no layer in this model"
                )
            by_layer[match["layer"]][next(part for part in ("down", "up", "alpha") if match[part])] = name
            has_default |= bool(match["default"])
        if not by_layer:
            raise InputError("it has no tensors")
        for layer, names in by_layer.items():
            # Under MiniMax's names only DiffSynth writes `.default`, and only it leaves q, k and v head by head.
            self._add_pair(source, _with_dots(layer), names, is_interleaved=has_default)

    def _add_pair(self, source: LoraSource, layer: str, names: Mapping[str, str], is_interleaved: bool) -> None:
        shapes, any_name = source.tensors.shapes, min(names.values())
        if not names.keys() >= {"down", "up"}:
            raise InputError(f"it lacks the other half of {any_name}, which alone has no layer in this model")
        down, up = shapes[names["down"]], shapes[names["up"]]
        if layer in self._shapes:
            is_swapped = layer.endswith("ff.net.0.proj") and _peft_options(source.header).get("swiglu_gate_first")
            rows = self._shapes[layer][0]
            places = {layer: Place(layer, torch.arange(rows).roll(rows // 2) if is_swapped else slice(None))}
        else:  # B's rows move as the layer's own do
            found = places_of(f"{layer}.weight", up, transformer_rule(self._config, is_interleaved))
            places = {name.removesuffix(".weight"): place for name, place in found.items()}
        if not places or not places.keys() <= self._shapes.keys():
            raise InputError(f"its tensor {any_name} has no layer in this model")
        outputs, inputs = sum(self._shapes[name][0] for name in places), self._shapes[next(iter(places))][1]
        if len(down) != 2 or not down[0] or (down[1], up) != (inputs, (outputs, down[0])):
            is_adaln = self._is_pruned and layer.endswith("linear")
            raise InputError(
                f"{names['down']} {down} and {names['up']} {up} do not fit this model's layer of {inputs} inputs and "
                f"{outputs} outputs. "
                + ("A pruned model has no room for a LoRA on AdaLN" if is_adaln else "It is another model's")
            )
        if "alpha" in names:
            alpha: float | None = float(_read(source.tensors, names["alpha"]))
        else:
            alpha = _alpha_in(source.header, has_kohyas_names=".lora_down" in names["down"])
        scale = source.strength * (1 if alpha is None else alpha / down[0])
        pair = _Pair(source, names["down"], names["up"], down[0], scale, len(places) > 1 and not is_interleaved)
        for name, place in places.items():
            self._terms[name].append((pair, place))


def _with_dots(layer: str) -> str:
    if not layer.startswith(_KOHYA):
        return layer
    return ".".join(re.findall("|".join([*_NAMES_WITH_UNDERSCORES, "[^_]+"]), layer.removeprefix(_KOHYA)))


def _peft_options(header: Mapping[str, str]) -> dict[str, Any]:
    try:
        options = json.loads(header.get("lora_adapter_metadata", "{}"))
        return {name.rpartition(".")[2]: value for name, value in options.items()}
    except (ValueError, AttributeError) as error:
        raise InputError(f"the lora_adapter_metadata in its header cannot be read: {error}") from None


def _alpha_in(header: Mapping[str, str], has_kohyas_names: bool) -> float | None:
    # musubi-tuner's converter renames the tensors and folds alpha into them, but leaves ss_network_alpha behind.
    kohyas_alpha, peft = header.get("ss_network_alpha") if has_kohyas_names else None, _peft_options(header)
    try:
        alpha = header.get("alpha") or kohyas_alpha or peft.get("lora_alpha")
        alpha = None if alpha is None else float(alpha)
    except (ValueError, TypeError) as error:
        raise InputError(f"the alpha in its header cannot be read: {error}") from None
    if unread := [option for option in ("alpha_pattern", "use_rslora", "use_dora") if peft.get(option)]:
        raise InputError(f"its header asks for {unread[0]}, which h3run does not apply")
    return alpha


def _read(source: TensorSource, name: str) -> Tensor:
    return dense(next(source.read([{name: torch.float32}], _CPU))[name], torch.float32)


def tensor_names(layer: str) -> tuple[str, str]:
    return f"{layer}.lora_A.default.weight", f"{layer}.lora_B.default.weight"


def lora_layers(transformer: Any) -> Iterator[tuple[str, str, int, int]]:
    """Each layer that H3-World's LoRA changes: our name, upstream's name, its inputs and its outputs."""
    config = transformer.config
    hidden, inner = config.hidden_size, config.num_attention_heads * config.attention_head_dim
    for ours, theirs, count in (
        ("transformer_blocks", "blocks", config.num_layers),
        ("token_refiner.refiner_blocks", "token_refiner.blocks", config.num_refiner_layers),
    ):
        for index in range(count):
            yield f"{ours}.{index}.attn.to_qkv", f"{theirs}.{index}.attn.qkv_proj", hidden, 3 * inner
            yield f"{ours}.{index}.attn.to_out.0", f"{theirs}.{index}.attn.out_proj", inner, hidden
