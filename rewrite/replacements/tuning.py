"""Find, once for each class of shape, whether a Triton kernel is right and beats the library.

This module imports triton. `dispatch` loads it only when a kernel is needed.
"""

from __future__ import annotations

import hashlib
import threading
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import triton
from torch import Tensor
from triton.runtime.errors import OutOfResources

from rewrite.kernels.gpu import attention, linear, norm
from rewrite.kernels.gpu.chip import INTERPRETED, Unsupported, chip_of, require_supported
from rewrite.replacements import tuning_cache
from rewrite.replacements.dispatch import KernelWarning

__all__ = ["INTERPRETED", "KERNELS", "TUNER", "Kernel", "Tuner", "Unsupported"]

Args = tuple[Any, ...]
Options = dict[str, Any]

LIBRARY = "library"

# As a share of a row's largest result. This check is for miscompiled kernels, not for last bits.
TOLERANCES = {torch.float32: 1e-3, torch.float16: 5e-3, torch.bfloat16: 3e-2}
TF32_TOLERANCE = 2e-2


@dataclass(frozen=True)
class Kernel:
    """A launcher, and the module that has its `configs`, `shape_class` and `typical`."""

    name: str
    launch: Callable[..., Any]
    module: ModuleType

    def configs(self, args: Args, options: Options) -> tuple[Any, ...]:
        require_supported(*args)
        return self.module.configs(chip_of(args[0].device), *args, **options)


KERNELS = {
    kernel.name: kernel
    for kernel in (
        Kernel("attention", attention.attention, attention),
        Kernel("linear", linear.linear, linear),
        Kernel("rms_norm", norm.rms_norm, norm),
        Kernel("layer_norm", norm.layer_norm, norm),
    )
}


@dataclass(frozen=True)
class Choice:
    """A kernel's configuration, or None and the reason for the library path."""

    config: Any = None
    reason: str = ""


class Disagreement(Exception):
    """A kernel's output differs from the library's."""


def seconds_per_call(call: Callable[[], object], device: torch.device) -> float:
    """Time calls back to back on the wall clock, so that the cost of launching counts too."""

    def timed(repeats: int) -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return (time.perf_counter() - start) / repeats

    repeats = max(1, min(100, int(0.01 / timed(1))))
    return min(timed(repeats) for _ in range(3))


class Tuner:
    """Remembers a choice for each class of shape, in memory and on disk."""

    def __init__(
        self, clock: Callable[[Callable[[], object], torch.device], float] = seconds_per_call
    ) -> None:
        self._clock = clock
        self._choices: dict[tuple[object, ...], Choice] = {}
        self._warned: set[str] = set()
        self._lock = threading.RLock()

    def run(
        self, kernel: Kernel, library_fn: Callable[..., Any], args: Args, options: Options
    ) -> tuple[Any, Any, str]:
        """The result; and the kernel's configuration, or None and why the library ran."""
        first = args[0]
        key = (first.device, kernel.name, first.dtype, _uses_tf32(first))
        key += kernel.module.shape_class(*args, **options)
        choice = self._choices.get(key)
        if choice is None:
            with self._lock:
                choice = self._choices.get(key) or self._choose(
                    key, kernel, library_fn, args, options
                )
        if choice.config is not None:
            try:
                return kernel.launch(*args, **options, config=choice.config), choice.config, ""
            except torch.OutOfMemoryError:
                raise
            except Unsupported as error:
                choice = Choice(reason=str(error))
            except Exception as error:  # another layout in the same class is another build
                choice = self._give_up(key, kernel, error)
        return library_fn(*args, **options), None, choice.reason

    def _choose(
        self,
        key: tuple[object, ...],
        kernel: Kernel,
        library_fn: Callable[..., Any],
        args: Args,
        options: Options,
    ) -> Choice:
        device = args[0].device
        try:
            configs = {str(config): config for config in kernel.configs(args, options)}
            disk_key = f"{_environment(device)} {key[1:]}"
            seconds = tuning_cache.load(disk_key)
            if LIBRARY not in seconds or not seconds.keys() <= {LIBRARY, *configs}:
                if _capturing(device):
                    return Choice(reason="not tuned before a CUDA graph was captured")
                seconds = self._measure(kernel, configs, library_fn, args, options)
                tuning_cache.store(disk_key, seconds)
        except Unsupported as error:
            return Choice(reason=str(error))
        except torch.OutOfMemoryError:
            choice = Choice(reason="too little memory to tune")
        except Exception as error:
            return self._give_up(key, kernel, error)
        else:
            fastest = min(seconds, key=seconds.__getitem__)
            choice = Choice(reason="faster") if fastest == LIBRARY else Choice(configs[fastest])
        self._choices[key] = choice
        return choice

    def _measure(
        self,
        kernel: Kernel,
        configs: dict[str, Any],
        library_fn: Callable[..., Any],
        args: Args,
        options: Options,
    ) -> dict[str, float]:
        device = args[0].device
        args = kernel.module.typical(*args, **options)
        library = partial(library_fn, *args, **options)
        expected = library()
        widened = cache(lambda: library_fn(*map(_widen, args), **options))
        seconds = {LIBRARY: self._clock(library, device)}
        too_large = None
        for name, config in configs.items():
            launch = partial(kernel.launch, *args, **options, config=config)
            try:
                result = launch()
            except OutOfResources as error:  # a smaller tile may still fit
                too_large = error
                continue
            if not _agrees(result, expected, widened):
                raise Disagreement(f"configuration {name} differs from the library's result")
            seconds[name] = self._clock(launch, device)
        if too_large and len(seconds) == 1:
            raise too_large
        return seconds

    def _give_up(self, key: tuple[object, ...], kernel: Kernel, error: Exception) -> Choice:
        """Not written to disk: the cause, such as a missing C compiler, may be mended."""
        reason = f"{type(error).__name__}: {error}"
        choice = self._choices[key] = Choice(reason=reason)
        if kernel.name not in self._warned:
            self._warned.add(kernel.name)
            message = f"rewrite: the {kernel.name} kernel failed, so the library path runs"
            warnings.warn(f"{message}. {reason}", KernelWarning, stacklevel=2)
        return choice


TUNER = Tuner()


def _uses_tf32(tensor: Tensor) -> bool:
    return tensor.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"


def _capturing(device: torch.device) -> bool:
    """Tuning waits for the device, which a capture forbids."""
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


@cache
def _environment(device: torch.device) -> str:
    """All that makes a timing stale when it changes."""
    here = Path(__file__).parent
    sources = sorted([*here.glob("*.py"), *Path(attention.__file__).parent.glob("*.py")])
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    return f"{name}, torch {torch.__version__}, triton {triton.__version__}, code {digest}"


def _widen(tensor: Tensor | None) -> Tensor | None:
    return tensor.float() if tensor is not None and tensor.is_floating_point() else tensor


def _outputs(result: Any) -> list[Tensor]:
    return [out for out in (result if isinstance(result, tuple) else (result,)) if out is not None]


def _agrees(result: Any, expected: Any, widened: Callable[[], Any]) -> bool:
    """Whether each element is near the library's result, as it is or computed in float32.

    In half precision the library rounds at each step, and can be the less accurate of the two.
    """
    for index, (got, want) in enumerate(zip(_outputs(result), _outputs(expected), strict=True)):
        near = _near(got, want)
        if not near.all() and not (near | _near(got, _outputs(widened())[index])).all():
            return False
    return True


def _near(got: Tensor, want: Tensor) -> Tensor:
    tolerance = TF32_TOLERANCE if _uses_tf32(got) else TOLERANCES[got.dtype]
    got, want = got.float(), want.float()
    size = want.nan_to_num(0.0, 0.0, 0.0).abs()
    allowed = tolerance * torch.maximum(size.amax(-1, keepdim=True), size.mean())
    return torch.where(want.isfinite(), (got - want).abs() <= allowed, ~got.isfinite())
