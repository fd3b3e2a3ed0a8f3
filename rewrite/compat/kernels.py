"""PyTorch's private kernels.

They come and go with the release and the platform, so each is looked up only when it is used.
"""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from rewrite.compat.operators import attention_choice

gelu_ = torch._C._nn.gelu_  # type: ignore[attr-defined,unused-ignore]

# A weight is packed once and serves any number of rows: a layout chosen for this many is as fast
# for few, but not the other way round.
PACKED_ROWS = 512


def flash_attention() -> Any:
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default


def flash_attention_backward() -> Any:
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default


def has_fused_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, grouped: bool
) -> bool:
    """Whether `scaled_dot_product_attention` would take a fused kernel, and not its own chain."""
    try:
        choice = attention_choice(q, k, v, mask, 0.0, causal, enable_gqa=grouped)
    except RuntimeError:  # this device has no such kernel, or every one is switched off
        return False
    return choice not in (SDPBackend.MATH.value, SDPBackend.ERROR.value)


def keep_gpu_busy(cycles: int) -> None:
    torch.cuda._sleep(cycles)


def onednn_linear() -> Any:
    return torch.ops.mkldnn._linear_pointwise


def onednn_conv() -> Any:
    return torch.ops.mkldnn._convolution_pointwise


def pack_for_onednn(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight.detach().contiguous(), PACKED_ROWS)


def pack_conv(weight: Tensor, geometry: Sequence[Any], size: Sequence[int]) -> Tensor:
    """The input's `size` picks the layout; oneDNN converts it if a later size needs another."""
    dense = weight.detach().contiguous()
    return torch.ops.mkldnn._reorder_convolution_weight(dense, *geometry, size)


def onednn_takes(dtype: torch.dtype) -> bool:
    if dtype == torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    if dtype == torch.float16:
        return bool(torch.ops.mkldnn._is_mkldnn_fp16_supported())
    return dtype == torch.float32


def int_mm(left: Tensor, right: Tensor) -> Tensor:
    return torch._int_mm(left, right)


def has_vnni() -> bool:
    return torch.cpu._is_vnni_supported()


def free_blas_buffers() -> None:
    """MKL keeps megabytes of idle scratch space for each thread that has run a product."""
    with contextlib.suppress(OSError, AttributeError):  # a build without it
        ctypes.CDLL(torch._C.__file__).mkl_serv_free_buffers()
