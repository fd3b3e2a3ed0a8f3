"""Find, once for each class of calls, whether a kernel is right and beats the library."""

from __future__ import annotations

import functools
import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rewrite import cache, closeness, values
from rewrite.compat.dispatch import matmul_precision
from rewrite.files import source_hash
from rewrite.kernels.unsupported import TooLarge, Unsupported
from rewrite.replacements.operators.record import Implementation, Operator, Trial
from rewrite.replacements.selection import clocks
from rewrite.replacements.selection.records import KernelWarning

LIBRARY = "library"
# As a share of a row's largest result. This check is for miscompiled kernels, not for last bits.
TOLERANCES = {torch.float32: 1e-3, torch.float16: 5e-3, torch.bfloat16: 3e-2}
TF32_TOLERANCE = 2e-2


@dataclass(frozen=True)
class Choice:
    """A kernel's configuration, or None and the reason for the library path."""

    config: Any = None
    reason: str = ""
    lasts: bool = True


class Disagreement(Exception):
    """A kernel's output differs from the library's."""


class Tuner:
    """Remembers a choice for each class of calls, in memory and on disk."""

    def __init__(self, clock: clocks.Clock = clocks.seconds_per_call) -> None:
        self._clock = clock
        self._choices: dict[tuple[object, ...], Choice] = {}
        self._warned: set[str] = set()
        self._lock = threading.RLock()

    def choose(self, operator: Operator[Any], kernel: Implementation[Any], call: Any) -> Choice:
        """The fastest of the kernel's configurations and the library; its default if untimed."""
        configs, trial = kernel.supports(call), kernel.trial(call)
        if trial is None:
            return Choice(configs[0])
        first, key = call[0], _key(operator, call[0], trial)
        with self._lock:
            if key in self._choices:
                return self._choices[key]
            named = {str(config): config for config in configs}
            code = source_hash("kernels", "replacements")
            disk_key = f"{trial.environment} {torch.__version__} {code} {key[1:]}"
            seconds = cache.load(disk_key) or {}
            try:
                if LIBRARY not in seconds or not seconds.keys() <= {LIBRARY, *named}:
                    if _capturing(first.device):
                        return Choice(None, "not tuned before a CUDA graph was captured", False)
                    seconds = self._measure(operator, kernel, named, trial)
                    cache.store(disk_key, seconds)
            except Unsupported as error:
                return Choice(reason=str(error))
            except torch.OutOfMemoryError:
                choice = Choice(reason="too little memory to tune")
            except Exception as error:
                return self.give_up(operator, first, trial, error)
            else:
                fastest = _fastest(seconds, trial)
                choice = Choice(reason="faster") if fastest == LIBRARY else Choice(named[fastest])
            self._choices[key] = choice
            return choice

    def give_up(
        self, operator: Operator[Any], first: Tensor, trial: Trial[Any] | None, error: Exception
    ) -> Choice:
        """Not written to disk: the cause, such as a missing C compiler, may be mended."""
        choice = Choice(reason=f"{type(error).__name__}: {error}")
        if trial:
            self._choices[_key(operator, first, trial)] = choice
        self.warn_once(f"the {operator.name} kernel failed", choice.reason)
        return choice

    def warn_once(self, event: str, reason: str) -> None:
        if event not in self._warned:
            self._warned.add(event)
            message = f"rewrite: {event}, so the library path runs. {reason}"
            warnings.warn(message, KernelWarning, stacklevel=2)

    def _measure(
        self,
        operator: Operator[Any],
        kernel: Implementation[Any],
        configs: dict[str, Any],
        trial: Trial[Any],
    ) -> dict[str, float]:
        def bound(way: Implementation[Any], call: Any, config: Any = None) -> Callable[[], Any]:
            return functools.partial(way.prepare(call, config), *operator.tensors(call))

        # The library gets a sample of its own, since a weight has only one packed copy.
        sample, library = trial.sample(), operator.implementations[-1]
        runs = {LIBRARY: bound(library, trial.sample())}
        expected, device = runs[LIBRARY](), sample[0].device
        widened = functools.cache(lambda: bound(library, operator.call(*map(_widen, sample)))())
        tolerance = TF32_TOLERANCE if uses_tf32(sample[0]) else TOLERANCES[sample[0].dtype]
        seconds, too_large = {LIBRARY: self._clock(runs[LIBRARY], device)}, None
        for name, config in configs.items():
            run = bound(kernel, sample, config)
            try:
                if kernel.builds_at_launch:
                    run()  # later runs launch by a shorter way, and that is the one to check
                result = run()
            except TooLarge as error:
                too_large = error
                continue
            if not _agrees(result, expected, widened, tolerance):
                raise Disagreement(f"configuration {name} differs from the library's result")
            runs[name], seconds[name] = run, self._clock(run, device)
        if too_large and len(seconds) == 1:
            raise too_large
        for _ in range(trial.rounds - 1):
            if _fastest(seconds, trial) == LIBRARY:
                seconds = {n: min(seconds[n], self._clock(run, device)) for n, run in runs.items()}
        return seconds


TUNER = Tuner()


def _key(operator: Operator[Any], first: Tensor, trial: Trial[Any]) -> tuple[object, ...]:
    return (first.device, operator.name, first.dtype, uses_tf32(first), *trial.kind)


def _fastest(seconds: dict[str, float], trial: Trial[Any]) -> str:
    return min(seconds, key=lambda name: seconds[name] * (trial.margin if name == LIBRARY else 1))


def uses_tf32(tensor: Tensor) -> bool:
    return tensor.dtype == torch.float32 and matmul_precision() == "tf32"


def _capturing(device: torch.device) -> bool:
    """Tuning waits for the device, which a capture forbids."""
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def _widen(arg: Any) -> Any:
    return arg.float() if isinstance(arg, Tensor) and arg.is_floating_point() else arg


def _agrees(result: Any, expected: Any, widened: Callable[[], Any], tolerance: float) -> bool:
    """Whether each element is near the library's result, as it is or computed in float32.

    In half precision the library rounds at each step, and can be the less accurate of the two.
    """
    pairs = zip(values.tensors_in(result), values.tensors_in(expected), strict=True)
    for index, (got, want) in enumerate(pairs):
        if not (near := _near(got, want, tolerance)).all():
            near |= _near(got, values.tensors_in(widened())[index], tolerance)
        if not near.all():
            return False
    return True


def _near(got: Tensor, want: Tensor, tolerance: float) -> Tensor:
    size = closeness.magnitude(want.float())
    allowed = tolerance * torch.maximum(size.amax(-1, keepdim=True), size.mean())
    return closeness.near(got.float(), want.float(), allowed) | ~(got.isfinite() | want.isfinite())
