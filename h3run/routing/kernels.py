"""Dense attention kernels. Each takes q, k, v as [rows, heads, dim], and gives the output and the log-sum-exp."""

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from importlib import metadata
from importlib.util import find_spec

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from h3run import internals

Kernel = Callable[..., tuple[Tensor, Tensor]]

MASKED = "masked"  # not a dense kernel: the name of the plain path
SAGE = "sage"
FP8 = torch.float8_e4m3fn
_FP8_MAX = 448.0
_HOPPER = 9
_FA3_HEAD_DIM = 128
_INT32_LIMIT = 2**31


def exact_kernels(device: torch.device, dtype: torch.dtype, head_dim: int) -> list[str]:
    """The exact kernels that this device should be able to run, the fastest first."""
    if device.type == "cpu":
        return ["cpu", MASKED]
    if dtype == torch.float32 or head_dim not in (32, 64, 128):
        return [MASKED]
    if torch.cuda.get_device_capability(device)[0] < _HOPPER:
        return ["flash", MASKED]
    if can_run_fa3(device) and head_dim == _FA3_HEAD_DIM and has_fa3():
        return ["fa3", "cudnn", "flash", MASKED]
    return ["cudnn", "flash", MASKED]


def can_run_fa3(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == _HOPPER


def has_fa3() -> bool:
    """Whether FlashAttention-3 is installed. If it cannot be imported, the check at load says why."""
    return find_spec("fa3_fwd_interface") is not None


def has_sage() -> bool:
    """Whether SageAttention 2 or later is installed. Version 1 gives no log-sum-exp."""
    with suppress(metadata.PackageNotFoundError):
        return int(metadata.version("sageattention").partition(".")[0]) >= 2
    return False


def to_fp8(values: Tensor, largest: Tensor) -> tuple[Tensor, Tensor]:
    """Values scaled so that `largest` fills FP8's range, and the float32 scale that undoes it."""
    scale = largest.float().clamp(min=1e-9) / _FP8_MAX
    return (values.float() / scale).clamp(-_FP8_MAX, _FP8_MAX).to(FP8), scale


def heads_to_fp8(values: Tensor) -> tuple[Tensor, Tensor]:
    """Values in FP8, and a scale for each head, [1, heads]."""
    # One axis at a time: the first compiles into the norm's kernel, and one long reduction would leave a GPU idle.
    largest = values.abs().amax(2).amax(0)
    rounded, scale = to_fp8(values, largest[:, None])
    return rounded, scale.view(1, -1)


def _as_batch(values: Tensor) -> Tensor:
    """[1, heads, rows, dim]. torch's kernels count offsets in int32, which a long view into q, k and v overflows."""
    if len(values) * values.stride(0) >= _INT32_LIMIT:
        values = values.contiguous()
    return values.transpose(0, 1)[None]


def plain_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    with without_cudnn_attention():
        return scaled_dot_product_attention(_as_batch(q), _as_batch(k), _as_batch(v), mask)[0].transpose(0, 1)


def _aten(operator: Callable[..., tuple[Tensor, ...]], *options: object) -> Kernel:
    def kernel(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        out, lse = operator(_as_batch(q), _as_batch(k), _as_batch(v), *options)[:2]
        return out[0].transpose(0, 1), lse.reshape(q.shape[1], -1).T

    return kernel


def _fa3(q: Tensor, k: Tensor, v: Tensor, *scales: Tensor) -> tuple[Tensor, Tensor]:
    from fa3_fwd_interface import flash_attn_func

    named = dict(zip(("q_descale", "k_descale", "v_descale"), scales, strict=False))
    out, lse = flash_attn_func(q[None], k[None], v[None], return_attn_probs=True, **named)
    return out[0], lse[0].T


def _sage(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """SageAttention rounds its inputs itself, and corrects the log-sum-exp for the mean that it takes off the keys."""
    from sageattention import sageattn  # type: ignore[import-not-found]

    out, lse = sageattn(*(_as_batch(it).transpose(1, 2) for it in (q, k, v)), tensor_layout="NHD", return_lse=True)
    # Its FP8 kernels divide each channel of v by its largest value, so a channel of zeros comes out as NaN.
    return out[0].masked_fill_(~v.any(0), 0), lse[0].T


def _cpu_fp8(q: Tensor, k: Tensor, v: Tensor, *scales: Tensor) -> tuple[Tensor, Tensor]:
    """FP8's rounding of the inputs without its speed, to try a profile on a small model."""
    return KERNELS["cpu"](*(values.float() * scale.T for values, scale in zip((q, k, v), scales, strict=True)))


KERNELS: dict[str, Kernel] = {
    "cpu": _aten(internals.cpu_attention),
    "flash": _aten(internals.flash_attention),
    "cudnn": _aten(internals.cudnn_attention, None, True),
    "fa3": _fa3,
    SAGE: _sage,
    # These take q, k and v in FP8, and then the scales of each.
    "cpu-fp8": _cpu_fp8,
    "fa3-fp8": _fa3,
}
FP8_FORM_OF = {"cpu": "cpu-fp8", "fa3": "fa3-fp8"}


def small_kernel(device: torch.device) -> Kernel:
    """The kernel for a few rows: full precision, and no plan to build for each new length, as cuDNN has."""
    return KERNELS["cpu" if device.type == "cpu" else "flash"]


def without_cudnn_attention() -> AbstractContextManager[object]:
    """Turn off cuDNN, which builds a plan for each new length. A kernel that is called by name is not affected."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])
