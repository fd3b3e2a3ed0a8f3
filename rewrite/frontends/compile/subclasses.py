"""A graph takes the tensors inside a wrapper, such as a quantised weight, in its place."""

from __future__ import annotations

import contextlib
import functools
import inspect
import operator
import pickle
from collections.abc import Callable, Iterator, Sequence
from importlib import metadata
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from rewrite.compat.dispatch import version_of
from rewrite.compat.wrappers import (
    inner_tensors,
    is_wrapper,
    paths,
    unwrapped,
    without_subclass_code,
)
from rewrite.values import picker

# Each wrapper, with the version that it had when it was last looked at.
_versions = WeakIdKeyDictionary()


def unwrapping(run: Callable[..., Any], inputs: Sequence[Any]) -> Callable[..., Any]:
    """From a function of `unwrapped(inputs)`, one of arguments like `inputs`."""
    wrappers = [at for at, value in enumerate(inputs) if is_wrapper(value)]
    getters, given = [_getter(inputs[at]) for at in wrappers], picker(wrappers)
    # The tensors inside the wrappers come after all the arguments, and are then put in order.
    order, count = list[int](), len(inputs)
    for at, value in enumerate(inputs):
        inside = len(paths(value)) if is_wrapper(value) else 0
        order += range(count, count + inside) if inside else [at]
        count += inside + bool(inside)
    in_order = picker(order)

    def call(*args: Any) -> Any:
        inner = chain.from_iterable(map(operator.call, getters, given(args)))
        return run(*in_order((*args, *inner)))

    return passing_on_writes(call, inputs) if wrappers else run


def rewrapping(run: Callable[..., Any], fakes: Sequence[Any]) -> Callable[..., Any]:
    """From a function of arguments like `fakes`, one of `unwrapped(fakes)`."""

    def wrapped(fake: Any, given: Iterator[Any]) -> Any:
        if not is_wrapper(fake):
            return next(given)
        names, context = inner_tensors(fake)
        inner = {name: wrapped(getattr(fake, name), given) for name in names}
        return type(fake).__tensor_unflatten__(inner, context, fake.shape, fake.stride())

    def call(*args: Any) -> Any:
        given = iter(args)
        return run(*[wrapped(fake, given) for fake in fakes])

    return call if any(map(is_wrapper, fakes)) else run


def named(value: Any) -> Any:
    """All that settles how a wrapper is traced, for the cache on disk. None if nothing does."""
    if not is_wrapper(value):
        return ()
    names, context = inner_tensors(value)
    inside = [named(getattr(value, name)) for name in names]
    try:
        parts = _release(type(value)), type(value).__qualname__, pickle.dumps(context), *inside
    except (pickle.PicklingError, AttributeError, TypeError):
        return None
    return None if None in parts else (names, parts)


@functools.cache
def _release(kind: type) -> str | None:
    """That of the installed package which defines a class. One's own code may change."""
    with contextlib.suppress(metadata.PackageNotFoundError, OSError, TypeError):
        package = metadata.distribution(kind.__module__.partition(".")[0])
        if Path(inspect.getfile(kind)).is_relative_to(str(package.locate_file(""))):
            # A library may choose its steps by what the processor has.
            return f"{kind.__module__} {package.version} {torch.backends.cpu.get_cpu_capability()}"
    return None


def _getter(wrapper: Any) -> Callable[[Any], tuple[Any, ...]]:
    """Dynamo guards the names. The last item only makes the result a tuple."""
    return operator.attrgetter(*paths(wrapper), "__class__")


def passing_on_writes(compiled: Callable[..., Any], inputs: Sequence[Any]) -> Callable[..., Any]:
    """A write to a wrapper leaves the versions of the tensors inside it as they were. Those are
    what the graph takes, so pass the change on before each call."""
    positions = [at for at, x in enumerate(inputs) if is_wrapper(x)]
    positions = [at for at in positions if not inputs[at].is_inference()]
    if not positions:
        return compiled

    chosen, last = picker(positions), list[int]()

    def call(*args: Any) -> Any:
        given = chosen(args)
        with without_subclass_code():
            versions = list(map(version_of, given))
        if (state := [*versions, *map(id, given)]) != last:
            for wrapper, now in zip(given, versions, strict=True):
                if _versions.setdefault(wrapper, now) != now:
                    _versions[wrapper] = now
                    inside = [t for t in unwrapped([wrapper]) if isinstance(t, torch.Tensor)]
                    torch.autograd.graph.increment_version(inside)
            last[:] = state
        return compiled(*args)

    return call
