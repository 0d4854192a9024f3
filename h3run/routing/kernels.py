"""Dense attention kernels. Each takes q, k, v as [rows, heads, dim], and gives the output and the log-sum-exp."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

Kernel = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]

MASKED = "masked"  # not a dense kernel: the name of the plain path
FP8 = torch.float8_e4m3fn
_FP8_MAX = 448.0
_HOPPER = 9
_FA3_HEAD_DIM = 128


def choose_kernel(device: torch.device, dtype: torch.dtype, head_dim: int, fp8: bool = False) -> str:
    if device.type == "cpu":
        return "cpu-fp8" if fp8 else "cpu"
    if dtype == torch.float32 or head_dim not in (32, 64, 128):
        return MASKED
    generation = torch.cuda.get_device_capability(device)[0]
    if generation == _HOPPER and head_dim == _FA3_HEAD_DIM and has_fa3():
        return "fa3-fp8" if fp8 else "fa3"
    return "cudnn" if generation >= _HOPPER else "flash"


@cache
def has_fa3() -> bool:
    try:
        import fa3_fwd_interface  # noqa: F401
    except (ImportError, OSError):
        return False
    return True


def to_fp8(values: Tensor, dims: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """Values scaled to fill FP8's range over `dims`, and the float32 scale that undoes it."""
    largest = values.abs()
    for dim in dims:  # one at a time: a single long reduction with few outputs would leave most of a GPU idle
        largest = largest.amax(dim, keepdim=True)
    scale = largest.float().clamp(min=1e-9) / _FP8_MAX
    return (values.float() / scale).clamp(-_FP8_MAX, _FP8_MAX).to(FP8), scale


def _heads_to_fp8(values: Tensor) -> tuple[Tensor, Tensor]:
    return to_fp8(values, (2, 0))


@cache
def _compiled_heads_to_fp8() -> Callable[[Tensor], tuple[Tensor, Tensor]]:
    return torch.compile(_heads_to_fp8, dynamic=False)


def _aten(operator: Callable[..., tuple[Tensor, ...]], *options: object) -> Kernel:
    def kernel(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        out, lse = operator(*(x.transpose(0, 1)[None] for x in (q, k, v)), *options)[:2]
        return out[0].transpose(0, 1), lse.reshape(q.shape[1], -1).T

    return kernel


def _fa3(q: Tensor, k: Tensor, v: Tensor, **scales: Tensor) -> tuple[Tensor, Tensor]:
    from fa3_fwd_interface import flash_attn_func

    out, lse = flash_attn_func(q[None], k[None], v[None], return_attn_probs=True, **scales)
    return out[0], lse[0].T


def _fa3_fp8(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    quantized, scales = [], {}
    for name, values in (("q", q), ("k", k), ("v", v)):
        torch._dynamo.maybe_mark_dynamic(values, 0)
        values, scale = _compiled_heads_to_fp8()(values)
        quantized.append(values)
        scales[f"{name}_descale"] = scale.view(1, -1)
    return _fa3(*quantized, **scales)


def _cpu_fp8(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """FP8's rounding of the inputs without its speed, to try a profile on a small model."""
    rounded = [(values.float() * scale).to(q.dtype) for values, scale in map(_heads_to_fp8, (q, k, v))]
    return KERNELS["cpu"](*rounded)


KERNELS: dict[str, Kernel] = {
    "cpu": _aten(torch.ops.aten._scaled_dot_product_flash_attention_for_cpu),
    "cpu-fp8": _cpu_fp8,
    "flash": _aten(torch.ops.aten._scaled_dot_product_flash_attention),
    "cudnn": _aten(torch.ops.aten._scaled_dot_product_cudnn_attention, None, True),
    "fa3": _fa3,
    "fa3-fp8": _fa3_fp8,
}


def small_kernel(device: torch.device) -> Kernel:
    """For a few rows: full precision, and no plan to build for each new length, as cuDNN has."""
    return KERNELS["cpu" if device.type == "cpu" else "flash"]


def without_cudnn_attention() -> AbstractContextManager[object]:
    """For texts, of which each has another length. A kernel that is called by name is not affected."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])
