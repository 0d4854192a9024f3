"""Compiled forms of the blocks. Equal blocks share one graph, which is kept on disk for the next process."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from h3run import caches, internals

COMPILED, EAGER = "compiled", "eager"
_MOST_GRAPHS = 64  # each profile, patch and LoRA rank of an experiment has its own

RunBlock = Callable[..., Tensor]
"""Takes a block and its inputs. A block that held its own compiled form would be a cycle, and outlive its model."""


def _transformer_block(block: nn.Module, *inputs: Any) -> Tensor:
    return block(*inputs)


def _decoder_block(block: nn.Module, *inputs: Any) -> Tensor:
    """A function of its own, because torch keeps graphs and dynamic sizes per function."""
    return block(*inputs)


def transformer_block(form: str) -> RunBlock:
    return _compiled(_transformer_block, dynamic=False) if form == COMPILED else _transformer_block


def decoder_block(form: str) -> RunBlock:
    return _compiled(_decoder_block, dynamic=None) if form == COMPILED else _decoder_block


@cache
def _compiled(function: RunBlock, dynamic: bool | None) -> RunBlock:
    _keep_graphs_with_the_weights()
    internals.allow_graphs(_MOST_GRAPHS)
    # Choosing reduction kernels or padding by timing them would let a replay round differently.
    return torch.compile(function, dynamic=dynamic, options={"deterministic": True, "shape_padding": False})


def _keep_graphs_with_the_weights() -> None:
    with suppress(OSError):
        folder = caches.COMPILED.opened()
        caches.COMPILED.trim()
        # Importing torch's compiler fills the variable in with its default.
        is_unset = os.environ.get("TORCHINDUCTOR_CACHE_DIR") in (None, internals.default_compile_cache())
        if is_unset and os.access(folder, os.W_OK):
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder)
            os.environ.setdefault("TRITON_CACHE_DIR", str(folder / "triton"))
