"""Hypothesis draws one seed, and everything else follows from it.

A kernel's inputs have dozens of independent choices. Drawn one by one, most of the few examples
that the interpreter has time for would take the first option of nearly each.
"""

import math
import mmap
import os
import random

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.gpu_parts.chips import CHIPS
from rewrite.kernels.gpu.chip import DTYPES


class Inputs(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        torch.manual_seed(seed)
        self.dtype = self.choice(DTYPES)
        self.chip = CHIPS[self.one_of(*CHIPS, "sm_90", "sm_90")]

    def one_of(self, *options):
        return self.choice(options)

    def chance(self, probability):
        return self.random() < probability

    def size(self, most):
        """Often next to the edge of a tile."""
        edges = [n + step for n in (16, 32, 64, 128, 256, 512) for step in (-1, 0, 0, 1)]
        edges = [edge for edge in edges if edge <= most]
        return self.choice(edges) if edges and self.chance(0.4) else self.randint(1, most)

    def randn(self, *shape, scale=1.0, dtype=None):
        return self.scattered((torch.randn(shape) * scale).to(dtype or self.dtype))

    def scattered(self, values):
        """The same values, often permuted, misaligned or with gaps in memory."""
        if self.chance(0.4):
            return values
        order = list(range(values.dim()))
        movable = len(order) - self.chance(0.7)
        order[:movable] = self.sample(order[:movable], movable)
        permuted = values.permute(order)
        *outer, last = permuted.shape
        start, step, spare = self.one_of((0, 1, 0), (0, 1, 16), (0, 1, 3), (1, 1, 0), (0, 2, 0))
        room = values.new_empty(*outer, start + last * step + spare)
        view = room[..., start : start + last * step : step].copy_(permuted)
        return view.permute([order.index(axis) for axis in range(len(order))])

    def spoil(self, *tensors):
        """Put one NaN or infinity into one of the tensors."""
        tensor = self.choice([tensor for tensor in tensors if tensor is not None])
        place = tuple(self.randrange(size) for size in tensor.shape)
        tensor[place] = self.one_of(math.nan, math.inf, -math.inf)


def for_random_inputs(examples):
    """REWRITE_TEST_EXAMPLES sets another number of examples, for a longer search."""
    count = int(os.environ.get("REWRITE_TEST_EXAMPLES", examples))
    return lambda test: settings(max_examples=count)(given(seed=st.integers(0, 2**32))(test))


def far_apart(values, *strides):
    """A view with huge strides, in address space that is touched only where it has elements."""
    extent = 1 + sum((size - 1) * step for size, step in zip(values.shape, strides, strict=True))
    assert extent > 2**31
    space = torch.frombuffer(mmap.mmap(-1, extent * values.itemsize), dtype=values.dtype)
    return space.as_strided(values.shape, strides).copy_(values)
