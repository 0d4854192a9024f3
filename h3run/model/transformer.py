"""diffusers' transformer, patched, with its blocks wherever the placement has them."""

from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from h3run import internals
from h3run.model.hardware import Hardware
from h3run.model.kernels import OFF, Kernels
from h3run.model.memory.streaming import BlockStack
from h3run.model.profiles import Profile
from h3run.model.projection import (
    STOCK_LAYERS,
    Matmuls,
    as_projections,
    install_projections,
    layer_matmuls,
    set_matmuls,
)
from h3run.model.weights.lora import Loras
from h3run.model.weights.pruned import is_pruned
from h3run.model.weights.tensors import Filler, RandomTensors, TensorSource, Turns, assign, held_bytes, holding
from h3run.parallel.group import ALONE
from h3run.routing.processor import apply_patch


class TableLookup(nn.Module):
    """Takes the place of a block's AdaLN projection. The block is then handed its modulation table as `temb`."""

    def forward(self, table: Tensor) -> tuple[Tensor, ...]:
        return table.chunk(6, dim=-1)


@dataclass(frozen=True)
class _BlockReader:
    """Reads the weights of transformer or refiner blocks, and arranges them for their projections."""

    filler: Filler
    loras: Loras
    prefix: str
    stock_names: Sequence[str]
    matmul_of: Callable[[int], str | None]

    def matmuls(self, index: int) -> Matmuls:
        return layer_matmuls(f"{self.prefix}.{index}.", self.filler.source.formats, self.matmul_of(index))

    def __call__(self, indices: Sequence[int]) -> Iterator[dict[str, Tensor]]:
        prefixes = [f"{self.prefix}.{index}." for index in indices]
        arriving = self.filler.read_as_stored(self.stock_names, prefixes)
        for index, prefix in zip(indices, prefixes, strict=True):
            yield as_projections(next(arriving), prefix, self.loras, self.matmuls(index), self.filler.dtype)


class Transformer:
    """Takes over an empty stock transformer."""

    def __init__(
        self, module: Any, source: TensorSource, loras: Loras, hardware: Hardware, profile: Profile, kernels: Kernels
    ) -> None:
        self.module, self._kernels, self._loras = module.eval(), kernels, loras
        # Only AdaLN's layers are called `linear`.
        full_precision = [*internals.full_precision_parts(module), *(["linear"] if is_pruned(module) else [])]
        self._filler = Filler(source, hardware.device, hardware.dtype, full_precision, hardware.group)
        self._hooks: dict[str, RemovableHandle] = {}
        blocks, refiner = module.transformer_blocks, module.token_refiner.refiner_blocks
        self._8_bit_blocks = eight_bit = profile.eight_bit_blocks(len(blocks))
        self._empty_adaln = blocks[0].adaln_proj
        for block in blocks:
            block.adaln_proj = TableLookup()

        def matmul_of(index: int) -> str | None:
            return kernels.matmul if index in eight_bit else None

        names = list(blocks[0].state_dict())
        self._read_blocks = _BlockReader(self._filler, loras, "transformer_blocks", names, matmul_of)
        self._read_refiner = _BlockReader(self._filler, loras, "token_refiner.refiner_blocks", names, lambda _: None)
        for block in (*blocks, *refiner):
            install_projections(block)
        self._empty_block = deepcopy(blocks[0])
        self.blocks = BlockStack(blocks, self._read_blocks, hardware)

    @property
    def device_bytes(self) -> int:
        ends = (part for part in self.module.children() if part is not self.module.transformer_blocks)
        return held_bytes(ends) + self.blocks.device_bytes

    def apply_kernels(self) -> None:
        exact, eight_bit = self._kernels["attention"], self._kernels["8-bit attention"]
        blocks = range(self.module.config.num_layers)
        apply_patch(self.module, [eight_bit if eight_bit != OFF and i in self._8_bit_blocks else exact for i in blocks])
        for index, block in enumerate(self.module.transformer_blocks):
            set_matmuls(block, self._read_blocks.matmuls(index))
        self.module.rope.to(self._filler.device)

    def load_ends(self) -> None:
        """Load everything but the transformer blocks."""
        refiner = self.module.token_refiner
        for name, part in self.module.named_children():
            if part not in (self.module.transformer_blocks, refiner):
                self._filler.fill(part, f"{name}.")
        self._filler.fill(refiner.final_norm, "token_refiner.final_norm.")
        arriving = self._read_refiner(range(len(refiner.refiner_blocks)))
        for block in refiner.refiner_blocks:
            assign(block, next(arriving))
        for name in self._loras.layers:
            if "_blocks." not in name and name not in self._hooks:
                self._hooks[name] = self._adapt(self.module.get_submodule(name), name)

    def adaln_projections(self, blocks: Sequence[int]) -> Turns:
        """Each block's AdaLN projection, read by this process alone, and loaded only until the next is asked for."""
        prefixes = [f"transformer_blocks.{index}.adaln_proj." for index in blocks]
        layers = replace(self._filler, readers=ALONE).each_in_turn(self._empty_adaln, prefixes)
        for prefix, adaln in zip(prefixes, layers, strict=True):
            with self._adapt(adaln.get_submodule("linear"), f"{prefix}linear"):
                yield adaln

    def random_blocks(self) -> Iterator[tuple[nn.Module, bool]]:
        """A random block of each kind, and whether it is 8-bit. Real weights could make rounding look like a fault."""
        random = replace(self._filler, source=RandomTensors(self._filler.source.shapes, self._filler.source.formats))
        stock = [name for names in STOCK_LAYERS.values() for name in names]
        kinds = {}
        for index in range(self.module.config.num_layers):
            formats = [random.source.formats.get(f"transformer_blocks.{index}.{name}.weight") for name in stock]
            kinds[index in self._8_bit_blocks, tuple(formats)] = index
        for (is_8_bit, _), index in kinds.items():
            block = deepcopy(self._empty_block)
            block.attn.set_processor(self.module.transformer_blocks[index].attn.processor)
            set_matmuls(block, self._read_blocks.matmuls(index))
            with holding(block, next(replace(self._read_blocks, filler=random)([index]))):
                yield block, is_8_bit

    def _adapt(self, layer: Any, name: str) -> RemovableHandle:
        """Add any LoRAs' term to a plain linear layer that has its weights, until the handle is removed."""
        adapter = self._loras.adapter([name], layer.weight.device, layer.weight.dtype)
        return layer.register_forward_hook(adapter.add_to if adapter else lambda *_: None)
