"""The two functions of a draft, and their inputs: arguments, and the tensors that they capture."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import numbers
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rewrite.compat.fakes import FakeTensor
from rewrite.compat.graphs import pytree
from rewrite.compat.operators import OpOverload, OpOverloadPacket, schema_of, short_name

SIDES = ("before", "after")
_SAY_NOTHING = (*SIDES, "lambda", "pattern", "replacement", "search", "replace", "f", "g", "fn")
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


class DraftError(ValueError):
    """No rule can be drafted from these functions."""


@dataclass(frozen=True)
class Input:
    """A tensor or another value that the functions get, and how a trace is to treat it.

    A tensor is traced with `shape` and `dtype`, and each axis that is not `pinned` is a symbol.
    A number is traced as a `scalar` or a `size` variable, or else as it is. It stays a number
    if anything is `pinned`.
    """

    name: str
    example: Any
    shape: tuple[int, ...] = ()
    dtype: torch.dtype | None = None
    pinned: frozenset[int] = frozenset()
    role: str = "fixed"

    @property
    def is_number(self) -> bool:
        return type(self.example) in (int, float)

    @staticmethod
    def of(name: str, value: Any) -> Input:
        if isinstance(value, Tensor):
            if value.layout is not torch.strided or value.is_nested:
                raise DraftError(f"`{name}` is not a dense tensor, and rules match no others")
            return Input(name, value, tuple(value.shape), value.dtype, role="tensor")
        if isinstance(value, numbers.Real) and not isinstance(value, bool):
            value = int(value) if isinstance(value, numbers.Integral) else float(value)
        return Input(name, value)


Inputs = tuple[Input, ...]


def changed(inputs: Inputs, at: int, **fields: Any) -> Inputs:
    return (*inputs[:at], replace(inputs[at], **fields), *inputs[at + 1 :])


class Pair:
    """Calls either function on other values than the examples."""

    def __init__(self, before: Any, after: Any, args: Any, kwargs: Mapping[str, Any] | None):
        self.functions = before, after
        if isinstance(args, Mapping):
            args, kwargs = (), {**args, **(kwargs or {})}
        args = tuple(args) if isinstance(args, list | tuple) else (args,)
        kwargs = dict(kwargs or {})
        for side, function in zip(SIDES, self.functions, strict=True):
            _check_call(side, function, args, kwargs)
        names = [*_positional_names(before, len(args)), *kwargs]
        self._layout = pytree.tree_structure((args, kwargs))
        self.inputs = tuple(
            Input.of("_".join([name, *re.findall(r"\w+", pytree.keystr(path))]), leaf)
            for name, value in zip(names, [*args, *kwargs.values()], strict=True)
            for path, leaf in pytree.tree_leaves_with_path(value)
        )
        self._arguments = len(self.inputs)
        self._captured: dict[Tensor, int] = {}  # each with its place among the inputs

    @property
    def title(self) -> str:
        """What the functions are called, if either name says what it does."""
        titles = (_title(function) for function in reversed(self.functions))
        return next((title for title in titles if title and title not in _SAY_NOTHING), "")

    def capture(self, side: int, tensors: Sequence[Tensor]) -> None:
        """Take tensors that a function holds as inputs. Equal ones on both sides are one."""
        known = {id(held): name for name, held in reversed(list(_holdings(self.functions[side])))}
        earlier = range(self._arguments, len(self.inputs))
        free = [at for at in earlier if not any(x is self.inputs[at].example for x in tensors)]
        for tensor in (tensor for tensor in tensors if tensor not in self._captured):
            name = re.sub(r"^([\d.]+)\.(.*)", r"\2.\1", known.get(id(tensor), "captured"))
            if twins := [at for at in free if _are_equal(self.inputs[at].example, tensor)]:
                self._captured[tensor] = min(twins, key=lambda at: self.inputs[at].name != name)
                free.remove(self._captured[tensor])
            else:
                self._captured[tensor] = len(self.inputs)
                self.inputs += (Input.of(name, tensor),)

    def call(
        self,
        side: int,
        values: Sequence[Any],
        mode: Swapping | None = None,
        wrap: Any = lambda f: f,
    ) -> list[Tensor]:
        """The tensors that a function returns, given a value for each input."""
        args, kwargs = pytree.tree_unflatten(values[: self._arguments], self._layout)
        mode = mode or Swapping()
        mode.swaps = {id(held): values[at] for held, at in self._captured.items()}
        with mode:
            result = wrap(self.functions[side])(*args, **kwargs)
        results = [mode.swap(leaf) for leaf in pytree.tree_leaves(result) if leaf is not None]
        for other in (leaf for leaf in results if not isinstance(leaf, Tensor)):
            kind = re.sub("^Sym", "", type(other).__name__).lower()
            raise DraftError(
                f"`{SIDES[side]}` returns a value of type {kind}, and not only tensors"
            )
        return results


class Swapping(TorchFunctionMode):
    """Gives a function other tensors for those that it holds, and notes any further real ones."""

    def __init__(self) -> None:
        super().__init__()
        self.swaps: dict[int, Tensor] = {}
        self.real: dict[int, Tensor] = {}

    def swap(self, value: Any) -> Any:
        value = self.swaps.get(id(value), value)
        if isinstance(value, Tensor) and not isinstance(value, FakeTensor):
            self.real[id(value)] = value
        return value

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = pytree.tree_map_only(Tensor, self.swap, (args, kwargs or {}))
        return self.run(func, args, kwargs)

    def run(self, func: Any, args: Any, kwargs: Any) -> Any:
        return func(*args, **kwargs)


def _signature(function: Any) -> inspect.Signature | None:
    with contextlib.suppress(TypeError, ValueError):
        return inspect.signature(function.forward if isinstance(function, nn.Module) else function)
    return None


def _check_call(side: str, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    if not callable(function) or isinstance(function, type):
        given = "a class" if isinstance(function, type) else type(function).__name__
        raise TypeError(f"`{side}` must be a function or a module, not {given}")
    try:
        if signature := _signature(function):
            signature.bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(f"`{side}` cannot be called on the example inputs: {error}") from None


def _positional_names(function: Any, count: int) -> list[str]:
    if isinstance(function, OpOverloadPacket):
        function = getattr(function, function.overloads()[0])
    if isinstance(function, OpOverload):
        names = [arg.name.replace("self", "x") for arg in schema_of(function).arguments]
    else:
        params = signature.parameters.values() if (signature := _signature(function)) else ()
        names = [p.name for p in itertools.takewhile(lambda p: p.kind not in _VARIADIC, params)]
    others = (name for name in itertools.cycle("xyzw") if name not in names or len(names) > 3)
    return list(itertools.islice(itertools.chain(names, others), count))


def _title(function: Any) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    name = short_name(function) if hasattr(function, "__name__") else ""
    name = type(function).__name__ if isinstance(function, nn.Module) else name
    return re.sub(r"(?<=[a-z]{2})(?=[A-Z])", "_", name).lower().strip("<>_")


def _holdings(function: Any) -> Iterator[tuple[str, Any]]:
    """What a function can reach without an argument, by name."""
    if isinstance(function, functools.partial):
        yield from function.keywords.items()
        signature = _signature(function.func)
        yield from zip(signature.parameters if signature else (), function.args, strict=False)
        yield from _holdings(function.func)
    elif isinstance(function, nn.Module):
        yield from itertools.chain(function.named_parameters(), function.named_buffers())
        yield from (pair for part in function.modules() for pair in vars(part).items())
    elif inspect.ismethod(function):
        yield from _holdings(function.__self__)
    elif inspect.isfunction(function):
        with contextlib.suppress(ValueError):  # a cell that is still empty
            seen = inspect.getclosurevars(function)
            defaults = inspect.signature(function).parameters.items()
            held = {**seen.globals, **seen.nonlocals, **{n: p.default for n, p in defaults}}
            yield from held.items()
            for name, module in ((n, m) for n, m in held.items() if isinstance(m, nn.Module)):
                yield from ((f"{name}_{inner}", value) for inner, value in _holdings(module))
    else:
        yield from getattr(function, "__dict__", {}).items()


def _are_equal(a: Tensor, b: Tensor) -> bool:
    is_alike = (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device)
    return is_alike and (a.is_meta or torch.equal(a, b))
