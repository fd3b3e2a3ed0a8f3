"""Check every load and store of an interpreted kernel. The interpreter itself checks none."""

import numpy as np
import torch
from triton.runtime.interpreter import TensorHandle, interpreter_builder
from triton.tools.tensor_descriptor import TensorDescriptor

from benchmarks.gpu_parts.chips import run_once
from rewrite.kernels.gpu.chip import Chip

NAN_BITS = {"bf16": np.uint16(0x7FC0), "fp16": np.float16("nan"), "fp32": np.float32("nan")}


def tensors_in(args):
    for arg in args:
        if isinstance(arg, tuple):
            yield from tensors_in(arg)
        elif isinstance(arg, TensorDescriptor):
            yield arg.base
        elif isinstance(arg, torch.Tensor):
            yield arg


def addresses(tensor):
    """Of each element, so that the gaps in a strided view are out of bounds too."""
    found = np.array([tensor.data_ptr()], np.int64)
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        steps = np.arange(size if stride else 1) * stride * tensor.itemsize
        found = np.add.outer(found, steps).ravel()
    return found


class Memory:
    """Fails a launch that strays from its arguments, or stores twice to one address."""

    def __init__(self, monkeypatch):
        self.forget()
        start = Chip.start
        load = interpreter_builder.create_masked_load
        store = interpreter_builder.create_masked_store

        def checked_start(chip, kernel, grid, device, args, options):
            self.launches.append((kernel.__name__, grid[0], args[-1]))
            self._alive.append(args)  # so that no address is used for two tensors
            self._valid = np.sort(np.concatenate([addresses(t) for t in tensors_in(args)]))
            before = len(self.stored)
            start(chip, kernel, grid, device, args, options)
            stored = np.concatenate(self.stored[before:])
            assert len(np.unique(stored)) == len(stored), "two stores race for one address"

        def checked_load(pointers, mask, other, *rest, **named):
            self.loaded.append(self._touched(pointers, mask, "load"))
            kind = pointers.get_element_ty()
            if other is None and kind.name in NAN_BITS:  # on a GPU, these lanes are undefined
                other = TensorHandle(np.full(pointers.data.shape, NAN_BITS[kind.name]), kind)
            return load(pointers, mask, other, *rest, **named)

        def checked_store(pointers, value, mask, *rest, **named):
            self.stored.append(self._touched(pointers, mask, "store"))
            return store(pointers, value, mask, *rest, **named)

        monkeypatch.setattr(Chip, "start", checked_start)
        monkeypatch.setattr(interpreter_builder, "create_masked_load", checked_load)
        monkeypatch.setattr(interpreter_builder, "create_masked_store", checked_store)

    def forget(self):
        self.launches, self.loaded, self.stored, self._alive = [], [], [], []

    def _touched(self, pointers, mask, what):
        # For a descriptor, Triton 3.6 passes a bare array as the mask.
        mask = mask if isinstance(mask, np.ndarray) else mask.data
        touched = pointers.data[mask.astype(bool)].astype(np.int64)
        nearest = self._valid[np.searchsorted(self._valid, touched).clip(max=len(self._valid) - 1)]
        assert np.array_equal(nearest, touched), f"a {what} is out of bounds"
        return touched

    def run(self, launcher, *args, **options):
        """Call a launcher, which must write all of its outputs and none of its inputs."""
        self.forget()
        result = run_once(launcher, *args, **options)
        stored = np.concatenate(self.stored)
        for out in tensors_in([result]):
            assert np.isin(addresses(out), stored).all(), "part of an output was never stored"
        for given in tensors_in(args):
            assert not np.isin(addresses(given), stored).any(), "an input was overwritten"
        return result

    def passes_over(self, tensor):
        """How many times the last call loaded the average element of `tensor`."""
        return np.isin(np.concatenate(self.loaded), addresses(tensor)).sum() / tensor.numel()
