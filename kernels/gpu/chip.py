"""What the launchers know about a device, and how a kernel is started on it."""

from __future__ import annotations

import ctypes
import re
import warnings
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.runtime.errors import OutOfResources
from triton.tools.tensor_descriptor import TensorDescriptor

from rewrite.kernels import codes
from rewrite.kernels.unsupported import TooLarge, Unavailable, Unsupported

INTERPRETED = bool(triton.knobs.runtime.interpret)
TRITON = tuple(map(int, re.findall(r"\d+", triton.__version__)[:3]))
DTYPES = (torch.float16, torch.bfloat16, torch.float32)

# Indices along one axis are 32-bit, with room for a tile that overhangs. Offsets are 64-bit.
MAX_AXIS = 2**31 - 2**17
PROGRAMS_EACH = 2
"""How many programs a kernel that splits its work aims to give each processor."""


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

    @property
    def has_sound_descriptors(self) -> bool:
        """Blackwell's driver can fault on the tensor map of a small tensor. 3.7.1 avoids that."""
        return self.family != "blackwell" or TRITON >= (3, 7, 1)

    def splits_to_fill(self, tiles: int) -> int:
        """Into how many parts to cut each tile's work, so that every processor gets some."""
        return -(-PROGRAMS_EACH * self.processors // tiles)

    def precision(self, dtype: torch.dtype) -> str:
        """How operands are multiplied: as they are (`ieee`), as `tf32`, or `split` into bfloat16.

        AMD's matrix cores take float32 itself. NVIDIA's do not.
        """
        if dtype != torch.float32:
            return "ieee"
        if torch.backends.cuda.matmul.fp32_precision == "tf32":
            return "ieee" if self.is_amd and self.arch != "gfx942" else "tf32"
        if self.family == "blackwell" and TRITON < (3, 9):
            # Earlier ones miscompile products that are chained through one accumulator there.
            raise Unsupported(f"float32 products on {self.arch} need Triton 3.9 or later")
        return "ieee" if self.is_amd else "split"

    def options(self, programs: int, roomy: bool, options: dict[str, int]) -> dict[str, int]:
        """Triton's `options` for a launch, completed. Raises if the grid is too large.

        NVIDIA's assembler spills a few registers if that fits another program on a processor.
        `roomy` stops it, for kernels whose programs are too few or too large to gain.
        """
        # Grids have one axis, since CUDA's other two end at 65,535. HIP counts threads.
        limit = (2**32 - 1) // (64 * options["num_warps"]) if self.is_amd else 2**31 - 1
        if programs > limit:
            raise Unsupported(f"{programs} programs exceed the grid limit of {limit}")
        registers = {"maxnreg": 255} if roomy and not self.is_amd else {}
        # Triton's default for fusing multiplies with adds differs between its versions.
        return options | registers | {"enable_fp_fusion": True}

    def start(
        self,
        kernel: Any,
        grid: tuple[int],
        device: torch.device,
        args: tuple[Any, ...],
        options: dict[str, int],
    ) -> Any:
        """Run `kernel` on the current stream of `device`. Returns its build, if there is one."""
        if not INTERPRETED:
            try:
                with torch.cuda.device(device):
                    if any(isinstance(arg, TensorDescriptor) for arg in args):
                        ensure_context(device)
                    return kernel[grid](*args, **options)
            except OutOfResources as error:
                raise TooLarge(str(error)) from error
        # NumPy reports the infinities and NaNs that the kernels compute on purpose.
        with np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "All-NaN", RuntimeWarning)
            kernel[grid](*args, **options)
        return None


@cache
def _cuda() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def ensure_context(device: torch.device) -> None:
    """A new thread has no CUDA context, and Triton encodes tensor maps before it sees to that."""
    context, cuda = ctypes.c_void_p(), _cuda()
    cuda.cuCtxGetCurrent(ctypes.byref(context))
    if not context:
        cuda.cuDeviceGet(ctypes.byref(handle := ctypes.c_int()), device.index or 0)
        cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), handle)
        cuda.cuCtxSetCurrent(context)


HOPPER = Chip("sm_90", 132, 227 * 1024)
"""The chip that the interpreter stands for."""


def chip_of(device: torch.device) -> Chip:
    # Triton's own helpers, such as tl.cdiv, took their mode when triton was imported.
    if isinstance(tl.cdiv, triton.JITFunction) == INTERPRETED:
        raise Unsupported("TRITON_INTERPRET changed after triton was imported; set it at start-up")
    if INTERPRETED and device.type in ("cpu", "cuda"):
        return HOPPER
    if not torch.empty(0, device=device).is_cuda:
        hint = "; set TRITON_INTERPRET=1 at start-up to interpret them" * (device.type == "cpu")
        raise Unsupported(f"the kernels need a GPU, and the tensors are on {device}{hint}")
    found = _examine(device)
    if isinstance(found, str):
        raise Unavailable(found)
    return found


@cache
def _examine(device: torch.device) -> Chip | str:
    """The chip of a GPU, or the reason why it can have no kernel."""
    gpu: Any = torch.cuda.get_device_properties(device)
    if not torch.version.hip and gpu.major < 8:
        return f"the kernels need sm_80 or later, and {device} is sm_{gpu.major}{gpu.minor}"
    if not torch.version.hip and (gpu.major, gpu.minor) == (10, 3) and TRITON < (3, 9):
        return "Triton before 3.9 miscompiles loops of products for sm_103; upgrade it"
    try:
        triton.runtime.driver.active.get_current_target()  # the first use builds Triton's driver
    except Exception as error:
        needs = "It needs a C compiler and Python's headers"
        return f"Triton cannot start ({type(error).__name__}: {error}). {needs}"
    if torch.version.hip:
        return Chip(gpu.gcnArchName.split(":")[0], gpu.multi_processor_count, 64 * 1024)
    arch = f"sm_{gpu.major}{gpu.minor}"
    return Chip(arch, gpu.multi_processor_count, gpu.shared_memory_per_block_optin)


_OTHERS = (torch.bool, torch.int32, torch.int64, *codes.DTYPES)  # masks, indices and codes


def require_supported(*operands: Tensor | None) -> None:
    """Raise `Unsupported` unless a kernel can address each of these tensors."""
    for tensor in (x for x in operands if x is not None):
        if tensor.dtype not in DTYPES and tensor.dtype not in _OTHERS:
            raise Unsupported(f"the kernels take float16, bfloat16 and float32, not {tensor.dtype}")
        count = tensor.numel()
        if count == 0 or (count > MAX_AXIS and max(tensor.shape) > MAX_AXIS):
            raise Unsupported(f"an axis of {list(tensor.shape)} is empty or too long")
