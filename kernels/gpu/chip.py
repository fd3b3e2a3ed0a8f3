"""What the launchers know about a device, and the one place where a kernel is launched."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from rewrite.kernels.unsupported import Unsupported

INTERPRETED = bool(triton.knobs.runtime.interpret)
DTYPES = (torch.float16, torch.bfloat16, torch.float32)

# Indices along one axis are 32-bit, with room for a tile that overhangs. Offsets are 64-bit.
LONGEST_AXIS = 2**31 - 2**17


@dataclass(frozen=True)
class Chip:
    """A kind of GPU."""

    arch: str
    """`sm_90`, `gfx942` and so on."""
    processors: int
    shared_memory: int
    """The most bytes that one program may use."""

    @property
    def is_amd(self) -> bool:
        return self.arch.startswith("gfx")

    @property
    def family(self) -> str:
        """The table of configurations that suits this chip."""
        if self.is_amd:
            return "amd"
        if self.shared_memory < 160 * 1024:
            return "compact"
        return {"8": "ampere", "9": "hopper"}.get(self.arch[3:-1], "blackwell")

    def precision(self, dtype: torch.dtype) -> str:
        """How `tl.dot` multiplies: it would default to TF32, which PyTorch does not."""
        wanted = dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
        return "tf32" if wanted and (not self.is_amd or self.arch == "gfx942") else "ieee"

    def launch(
        self,
        kernel: Any,
        programs: int,
        device: torch.device,
        *args: Any,
        roomy: bool = False,
        **options: int,
    ) -> None:
        """Run `programs` instances of `kernel` on the current stream of `device`.

        NVIDIA's assembler spills a few registers if that fits another program on a processor.
        `roomy` stops it, for kernels whose programs are too few or too large to gain.
        """
        if roomy and not self.is_amd:
            options["maxnreg"] = 255
        # Grids have one axis, since CUDA's other two end at 65,535. HIP counts threads.
        limit = (2**32 - 1) // (64 * options["num_warps"]) if self.is_amd else 2**31 - 1
        if programs > limit:
            raise Unsupported(f"{programs} programs exceed the grid limit of {limit}")
        # Triton's default for fusing multiplies with adds differs between its versions.
        self.start(kernel, (programs,), device, args, options | {"enable_fp_fusion": True})

    def start(
        self,
        kernel: Any,
        grid: tuple[int],
        device: torch.device,
        args: tuple[Any, ...],
        options: dict[str, int],
    ) -> None:
        if INTERPRETED:
            # NumPy reports the infinities and NaNs that the kernels compute on purpose.
            with np.errstate(all="ignore"), warnings.catch_warnings():
                warnings.filterwarnings("ignore", "All-NaN", RuntimeWarning)
                kernel[grid](*args, **options)
        else:
            with torch.cuda.device(device):
                kernel[grid](*args, **options)


CHIPS = {
    chip.arch: chip
    for chip in (
        Chip("sm_80", 108, 163 * 1024),
        Chip("sm_86", 84, 99 * 1024),
        Chip("sm_90", 132, 227 * 1024),
        Chip("sm_100", 148, 227 * 1024),
        Chip("gfx90a", 104, 64 * 1024),
        Chip("gfx942", 304, 64 * 1024),
    )
}
"""One chip of each kind, for building and interpreting kernels where there is no GPU."""


@cache
def chip_of(device: torch.device) -> Chip:
    # Triton's own helpers, such as tl.cdiv, took their mode when triton was imported.
    if isinstance(tl.cdiv, triton.JITFunction) == INTERPRETED:
        raise Unsupported("TRITON_INTERPRET changed after triton was imported; set it at start-up")
    if INTERPRETED and device.type in ("cpu", "cuda"):
        return CHIPS["sm_90"]
    if device.type != "cuda":
        hint = "; set TRITON_INTERPRET=1 at start-up to interpret them" * (device.type == "cpu")
        raise Unsupported(f"the kernels need a GPU, and the tensors are on {device}{hint}")
    gpu: Any = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return Chip(gpu.gcnArchName.split(":")[0], gpu.multi_processor_count, 64 * 1024)
    arch = f"sm_{gpu.major}{gpu.minor}"
    if gpu.major < 8:
        raise Unsupported(f"the kernels need sm_80 or later, and {device} is {arch}")
    return Chip(arch, gpu.multi_processor_count, gpu.shared_memory_per_block_optin)


def require_supported(first: Tensor, *others: Tensor | None) -> None:
    """Raise `Unsupported` unless a kernel can address all of these tensors together."""
    device = first.device
    for tensor in (first, *others):
        if tensor is None:
            continue
        if tensor.device != device:
            raise Unsupported(f"the tensors are on both {device} and {tensor.device}")
        if tensor.dtype not in DTYPES and (tensor is first or tensor.dtype != torch.bool):
            raise Unsupported(f"the kernels take float16, bfloat16 and float32, not {tensor.dtype}")
        count = tensor.numel()
        if count == 0 or (count > LONGEST_AXIS and max(tensor.shape) > LONGEST_AXIS):
            raise Unsupported(f"an axis of {list(tensor.shape)} is empty or too long")
