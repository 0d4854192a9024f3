"""Try each optimised piece against its plain form, on this device and at this pass's size."""

from functools import cache, partial

import torch
from torch import Tensor
from torch.nn.functional import linear

from h3run.model import compiling
from h3run.model.hardware import Hardware
from h3run.model.kernels import Disagrees, Kernels
from h3run.model.projection import fp8_matmul, int8_matmul, rows_to_fp8
from h3run.model.sequence import RowInputs
from h3run.model.transformer import Transformer
from h3run.model.vaes import Vaes
from h3run.model.weights.quantized import as_int8
from h3run.parallel.group import FakeGroup
from h3run.progress import Progress, Stage
from h3run.routing.accuracy import AttentionTrial
from h3run.routing.attention import Routes
from h3run.routing.kernels import SAGE
from h3run.routing.layout import Layout
from h3run.routing.merge import PLAIN
from h3run.routing.patch import Rules

# The largest relative error that rounding explains. A wrong kernel's is of the order of 1.
_ROUNDING = {torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 3e-2}
_FP8_ROUNDING = 0.15
_FP8_DRIFT = 0.02  # of a mean, in which rounding cancels. The probe, which would stop the run, allows a little more
_MATMUL_ROWS = 333
_LARGE_KEY_MEAN = 4.0  # only for a kernel that smooths the keys: it would take most of FP8's precision


def check_matmul(kernels: Kernels, hardware: Hardware, inputs: int, outputs: int) -> None:
    """Choose the 8-bit matmul. This comes before any block is loaded, since it decides how their weights are kept."""

    def check(matmul: str) -> None:
        # Rows of different sizes, so that a scale on the wrong axis shows.
        x, weight = (_random(hardware, rows, inputs) * _random(hardware, rows, 1) for rows in (_MATMUL_ROWS, outputs))
        ours = int8_matmul(x, as_int8(weight, x.dtype)) if matmul == "int8" else fp8_matmul(x, *rows_to_fp8(weight))
        _require_near(ours, linear(x, weight), _FP8_ROUNDING)

    kernels.settle("8-bit product", check)


def check_attention(kernels: Kernels, hardware: Hardware, layout: Layout, rules: Rules, heads: int, dim: int) -> None:
    routes = partial(Routes, layout, rules.reads, hardware.device)
    group, exact = hardware.group, _ROUNDING[hardware.dtype]
    own_heads = max(len(group.share(heads)), 1)
    trial = cache(partial(AttentionTrial, layout, routes(), own_heads, dim, hardware.dtype, group.size > 1))

    def check(kernel: str, merge: str, tolerances: tuple[float, float] = (exact, exact)) -> None:
        errors = trial(_LARGE_KEY_MEAN if kernel == SAGE else 0).errors(routes(merge), kernel)
        for error, tolerance in zip(errors, tolerances, strict=True):
            _require_within(error, tolerance)

    kernels.settle("attention", lambda kernel: check(kernel, PLAIN))
    kernels.settle("merge", lambda merge: check(kernels["attention"], merge))
    kernels.settle("8-bit attention", lambda kernel: check(kernel, kernels["merge"], (_FP8_ROUNDING, _FP8_DRIFT)))


def check_blocks(kernels: Kernels, hardware: Hardware, layout: Layout, rules: Rules, transformer: Transformer) -> None:
    """Choose the form of the blocks. The check compiles the same graphs that the pass will run."""

    def check(form: str) -> None:
        group = FakeGroup(hardware.group.rank, hardware.group.size)  # a form may fail in one process and not another
        rows = RowInputs(transformer.module, layout, rules, hardware.device, kernels["merge"], group)
        own_rows, width = len(group.share(layout.rows)), transformer.module.config.hidden_size
        # Small, so that nearly all of the output is the block's own work.
        hidden, table = _random(hardware, 1, own_rows, width) / 100, _random(hardware, 4, 6 * width) / 2
        for block, is_8_bit in transformer.random_blocks():
            ours, plain = (
                rows.through(compiling.transformer_block(name), block, hidden, table)
                for name in (form, compiling.EAGER)
            )
            _require_near(ours, plain, _FP8_ROUNDING if is_8_bit else _ROUNDING[hardware.dtype])

    kernels.settle("blocks", check)


def check_decoder(kernels: Kernels, hardware: Hardware, layout: Layout, vaes: Vaes, progress: Progress) -> None:
    """Choose the form of the decoder before denoising, so that a failure does not come minutes later."""

    def check(form: str) -> None:
        progress(Stage.CHECK_DECODER, 0, 1)
        shape = (1, vaes.video.config.latent_channels, vaes.chunk_slots, 2 * layout.rows_high, 2 * layout.rows_wide)
        latents = _random(hardware, *shape).float()
        ours, plain = vaes.decode_chunks([latents, latents], [form, compiling.EAGER])
        _require_near(ours, plain, _ROUNDING[vaes.dtype])
        progress(Stage.CHECK_DECODER, 1, 1)

    kernels.settle("decoder", check)


def _random(hardware: Hardware, *shape: int) -> Tensor:
    generator = torch.Generator(hardware.device).manual_seed(sum(shape))
    return torch.randn(shape, dtype=hardware.dtype, device=hardware.device, generator=generator)


def _require_near(ours: Tensor, plain: Tensor, tolerance: float) -> None:
    off, size = (torch.linalg.vector_norm(values, dtype=torch.float32) for values in (ours - plain, plain))
    _require_within(float(off / size), tolerance)


def _require_within(error: float, tolerance: float) -> None:
    if not error <= tolerance:
        raise Disagrees(f"it is {error:.2%} from the plain form, and rounding explains {tolerance:.2%}")
