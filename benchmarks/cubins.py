"""Compile the full-size blocks and the decoder to cubins for every kind of card, on a machine that has none.

    python -m benchmarks.cubins [WORD ...]

It needs a CUDA build of torch. Words, such as `sm86 fp8-weights`, choose the cases whose names have all of them.
Cases that give a card the same graph are compiled once. It shows that Inductor and Triton accept the code, and says
nothing of its results, of NCCL or of the attention kernels.
"""

# ruff: noqa: SLF001
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache
from itertools import product
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import triton
from torch import Tensor, nn
from torch._dynamo.device_interface import CudaInterface
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.codecache import PyCodeCache
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.hints import DeviceProperties
from torch._subclasses.fake_tensor import FakeTensorMode
from triton.backends.compiler import GPUTarget

from h3run import internals
from h3run.machine.capacity import DEFAULT_CLIP
from h3run.machine.random_model import random_configs, random_weights
from h3run.model import compiling
from h3run.model.blueprint import Blueprint
from h3run.model.hardware import Hardware
from h3run.model.kernels import Kernels
from h3run.model.modulation import TABLE_LINES
from h3run.model.profiles import load_profile
from h3run.model.transformer import Transformer
from h3run.model.weights.lora import Loras
from h3run.model.weights.quantized import NVFP4, Format
from h3run.model.weights.tensors import RandomTensors, assign
from h3run.parallel.group import Group
from h3run.resources import read_config
from h3run.routing.attention import Routes
from h3run.routing.kernels import FP8
from h3run.routing.patch import load_patch

CARDS = (80, 86, 89, 90, 100, 120)
WEIGHTS: dict[str, Callable[[str, Format], Format | None]] = {  # from a layer's name and its format in `compact`
    "bf16": lambda name, compact: None,
    "int8": lambda name, compact: compact,
    "fp8": lambda name, compact: Format(FP8, full_precision=".ff.net.2." in name),  # as ComfyUI's file is reported
    "nvfp4": lambda name, compact: Format(NVFP4),
}
_LARGEST_CLIP = replace(DEFAULT_CLIP, rows_high=34, rows_wide=60)  # whose offsets pass 32 bits
_CUDA, _META = torch.device("cuda", 0), Hardware(torch.device("meta"), "bf16")
_FAKE = FakeTensorMode(allow_non_fake_inputs=True)


class Call(NamedTuple):
    run: compiling.RunBlock
    block: nn.Module
    inputs: tuple[Any, ...]
    graph: str  # all that decides it, besides the block's weights and the card


class _Compiled(BaseException):
    """Ends a call before its kernels would be launched."""


def cases() -> Iterator[tuple[str, Callable[[], Iterator[Call]]]]:
    for profile, weights, processes in product(read_config("profiles"), WEIGHTS, (1, 8)):
        name = f"{profile} {weights}-weights {'split' if processes > 1 else 'alone'}"
        yield name, lambda case=(profile, weights, processes): _block_calls(*case)  # type: ignore[misc]
    yield "exact bf16-weights alone 1920x1088", lambda: _block_calls("exact", "bf16", 1, is_largest=True)
    yield "fast bf16-weights alone turbo", lambda: _block_calls("fast", "bf16", 1, turbo=True)
    yield "decoder", _decoder_calls


def _block_calls(
    profile_name: str, weights: str, processes: int, is_largest: bool = False, turbo: bool = False
) -> Iterator[Call]:
    """Each kind of block that such a model has, with the kernels that this card would try first."""
    configs, profile, rules = random_configs(full_size=True), load_profile(profile_name), load_patch().rules
    sources, loras = _random_weights(turbo)
    formats = {name: it for name, own in sources["transformer"].formats.items() if (it := WEIGHTS[weights](name, own))}
    source = replace(sources["transformer"], formats=formats)
    module = Blueprint(configs, {"transformer": source.shapes}).transformer
    config, card = module.config, Hardware(_CUDA, "bf16")
    if profile.matmuls and not card.matmuls_for(profile):
        return  # it is refused on this card
    kernels = Kernels(card, profile, rules, config.attention_head_dim, formats.values())
    transformer = Transformer(module, source, Loras(loras, module), _META, profile, kernels)
    transformer.apply_kernels()

    layout, group = _LARGEST_CLIP if is_largest else DEFAULT_CLIP, Group(0, processes)
    routes, rows = (
        Routes(layout, rules.reads, torch.device("cpu"), kernels["merge"], group),
        len(group.share(layout.rows)),
    )
    routes.handle, routes.row_groups = _fake(1, dtype=torch.float32), _per_row(layout.rows, dtype=torch.int64)
    channels = module.rope(torch.empty(1, 3, device="meta"))[0].shape[1]
    rotary = tuple(_per_row(rows, channels, dtype=torch.float32) for _ in range(2))
    internals.mark_dynamic(hidden := _fake(1, rows, config.hidden_size), 1)
    inputs = hidden, _fake(TABLE_LINES, 6 * config.hidden_size), _per_row(rows, dtype=torch.int64), rotary, routes
    for block, _ in transformer.random_blocks():
        processor: Any = block.get_submodule("attn").processor
        attention = "fp8" if "fp8" in processor.kernel else "bf16"
        matmuls = [getattr(layer, "matmul", None) for layer in block.modules()]
        graph = f"{attention} {matmuls} {rows} of {layout.rows}"
        yield Call(compiling.transformer_block(compiling.COMPILED), block, inputs, graph)


def _decoder_calls() -> Iterator[Call]:
    """Batches of tiles of two sizes, as 832×480 has: the second makes the graph that serves any size."""
    decoder = Blueprint(random_configs(full_size=True)).vae.decoder
    block, width = decoder.transformer_blocks[0], decoder.proj_out.in_features
    kept = set(internals.full_precision_parts(Blueprint(random_configs(full_size=True)).vae))
    assign(block, {name: it.half() for name, it in block.state_dict().items() if kept.isdisjoint(name.split("."))})
    for tiles in (8, 7):
        tables = decoder.rope.to("meta")(torch.empty(tiles, 1797, 3, device="meta"))
        inputs = (
            _fake(tiles, 1797, width, dtype=torch.float32),
            tuple(_fake(*it.shape, dtype=it.dtype) for it in tables),
        )
        with (
            patch.object(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False),
            patch.object(nn.functional, "scaled_dot_product_attention", _flash_attention),
            torch.autocast("cuda"),
        ):
            yield Call(compiling.decoder_block(compiling.COMPILED), block, inputs, f"{tiles} tiles")


def _flash_attention(query: Tensor, key: Tensor, value: Tensor, **_: object) -> Tensor:
    """What torch would choose on a card. With none, it falls back to the plain formula."""
    return internals.flash_attention(query.half(), key.half(), value.half())[0]


@cache
def _random_weights(turbo: bool) -> Any:
    return random_weights(random_configs(full_size=True), compact=True, turbo=turbo)


def _without_values(source: RandomTensors, name: str, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(source.shapes[name], dtype=dtype, device=device)


def _fake(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    with _FAKE:
        return torch.empty(shape, dtype=dtype, device=_CUDA)


def _per_row(*shape: int, dtype: torch.dtype) -> Tensor:
    internals.mark_dynamic(tensor := _fake(*shape, dtype=dtype), 0)
    return tensor


@contextmanager
def pretending(card: int) -> Iterator[None]:
    """torch and Triton are told of a card, and h3run that FlashAttention-3 is installed."""
    major, minor = divmod(card, 10)
    properties = SimpleNamespace(
        name=f"sm{card}",
        gcnArchName="",
        major=major,
        minor=minor,
        total_memory=80 * 2**30,
        L2_cache_size=40 * 2**20,
        multi_processor_count=108,
        warp_size=32,
        regs_per_multiprocessor=2**16,
        max_threads_per_block=1024,
        max_threads_per_multi_processor=2048 if card in (80, 90, 100) else 1536,
        shared_memory_per_block=48 * 2**10,
        shared_memory_per_block_optin=99 * 2**10,
        shared_memory_per_multiprocessor=100 * 2**10,
    )
    common = {"get_device_properties": properties, "current_device": 0}
    of_cuda = {"get_device_capability": (major, minor), "get_device_name": properties.name, "is_bf16_supported": True}
    answers: list[tuple[Any, dict[str, Any]]] = [
        (torch.cuda, common | of_cuda | {"_lazy_init": None, "_exchange_device": 0, "_maybe_exchange_device": 0}),
        (CudaInterface, common | {"is_available": True, "is_bf16_supported": True, "get_compute_capability": card}),
        (CudaInterface.Worker, common),
        (torch._inductor.runtime.triton_helpers, {"set_driver_to_gpu": None}),
        (sys.modules["h3run.routing.kernels"], {"has_fa3": True}),
    ]
    target = GPUTarget("cuda", card, properties.warp_size)
    driver = {"get_current_target": lambda: target, "get_current_device": lambda: 0, "get_current_stream": lambda _: 0}
    triton.runtime.driver.set_active(SimpleNamespace(**driver))
    DeviceProperties.create.cache_clear()
    with ExitStack() as stack:
        for owner, named in answers:
            for name, answer in named.items():
                stack.enter_context(patch.object(owner, name, lambda *_, answer=answer, **__: answer))
        yield


def cubins_of(call: Call) -> int:
    """How many kernels it has. Raises if the graph breaks, or one of them does not compile."""
    kernels, write_module = [], GraphLowering.compile_to_module

    def compile_kernel(_: object, name: str, source: str, device_str: str) -> None:
        kernel = getattr(PyCodeCache.load(source), name)
        if not kernel.compile_results:  # graphs share some kernels
            kernel.configs = kernel.configs[:1]
            kernel._precompile_worker()
        kernels.append(name)

    def stop(graph: GraphLowering) -> None:
        write_module(graph)
        raise _Compiled

    assign(call.block, {name: _fake(*it.shape, dtype=it.dtype) for name, it in call.block.state_dict().items()})
    with (
        patch.object(AsyncCompile, "triton", compile_kernel),
        patch.object(GraphLowering, "compile_to_module", stop),
        torch._dynamo.error_on_graph_break(True),
    ):
        try:
            call.run(call.block, *call.inputs)
        except _Compiled:
            return len(kernels)
    raise RuntimeError("it ran without being compiled")


def main(*words: str) -> None:
    if not torch.version.cuda:
        sys.exit(f"torch {torch.__version__} has no CUDA.\n{__doc__}")
    print(f"torch {torch.__version__}, Triton {triton.__version__}")
    scratch = tempfile.TemporaryDirectory()
    os.environ.update(dict.fromkeys(("H3RUN_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"), scratch.name))
    settings = {"compile_threads": 1, "use_static_cuda_launcher": False, "joint_graph_constant_folding": False}
    outcomes: dict[object, str] = {}
    failures = count = 0
    with (
        torch.no_grad(),
        torch._inductor.config.patch(settings | {"fx_graph_cache": False}),
        patch.object(RandomTensors, "_draw", _without_values),
    ):
        for card, (name, calls) in product(CARDS, cases()):
            if not set(words) <= {f"sm{card}", *name.split()}:
                continue
            started, found = time.perf_counter(), []
            torch.compiler.reset()
            with pretending(card):
                for call in calls():
                    key = card, call.graph, *((it.shape, it.dtype) for it in call.block.parameters())
                    if key not in outcomes:
                        outcomes[key] = _outcome(call)
                    found.append(outcomes[key])
            count, failures = count + bool(found), failures + any("FAILS" in outcome for outcome in found)
            seconds = time.perf_counter() - started
            print(f"sm{card} {name}: {', '.join(found) or 'not for this card'} ({seconds:.0f} s)", flush=True)
    print(f"{count} cases, {len(outcomes)} distinct graphs, {failures} failed")
    sys.exit(1 if failures or not count else 0)


def _outcome(call: Call) -> str:
    try:
        return f"{cubins_of(call)} kernels"
    except Exception as error:
        return f"FAILS with {type(error).__name__}: {' '.join(str(error).split())[:600]}"


if __name__ == "__main__":
    main(*sys.argv[1:])
