"""Run a launcher for a chip that this machine does not have."""

from __future__ import annotations

from functools import partial
from typing import Any

from torch import Tensor

from rewrite.kernels.gpu.chip import HOPPER, Chip
from rewrite.kernels.gpu.planner import plan
from rewrite.kernels.launch import Launcher

CHIPS = {
    chip.arch: chip
    for chip in (
        Chip("sm_80", 108, 163 * 1024),
        Chip("sm_86", 84, 99 * 1024),
        HOPPER,
        Chip("sm_100", 148, 227 * 1024),
        Chip("gfx90a", 104, 64 * 1024),
        Chip("gfx942", 304, 64 * 1024),
    )
}
"""One chip of each kind, for building and interpreting kernels where there is no GPU."""


def run_once(
    launcher: Launcher, *operands: Tensor | None, chip: Chip | None = None, **options: Any
) -> Any:
    """Plan one call of a launcher, and run it."""
    return plan(partial(launcher, **options), *operands, chip=chip)(*operands)
