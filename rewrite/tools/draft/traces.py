"""Trace both functions on the same symbolic inputs."""

from __future__ import annotations

import contextlib
import inspect
import os
import sys
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel

from rewrite.compat import process
from rewrite.compat.fakes import SYMBOLIC, enable_python_dispatcher, undisturbed
from rewrite.compat.graphs import pytree
from rewrite.compat.operators import OpOverload
from rewrite.compat.tracers import tracing
from rewrite.compat.tracers.tracing import Symbols, example_of
from rewrite.compiler.builtins.constants import CAST_METHODS
from rewrite.compiler.terms import post_order
from rewrite.engine.graph.facts import Context, GraphFacts
from rewrite.engine.graph.fakes import Fakes
from rewrite.ops import effects, schemas
from rewrite.tools.draft.functions import SIDES, DraftError, Inputs, Pair, Swapping
from rewrite.tools.draft.math_calls import following
from rewrite.tools.draft.scalars import Ledger
from rewrite.tools.printer import blocks
from rewrite.values import described, title

# The folders of PyTorch and of this package.
_LIBRARIES = tuple(sys.modules[name].__path__[0] + os.sep for name in ("torch", "rewrite"))
# These may return their very argument, whose later uses a trace would then take for the result's.
_IDLE_AT_TIMES = {*CAST_METHODS, "to", "type", "type_as", "contiguous", "dropout", "flatten"}
_HINT = "A rule has one fixed graph: use `torch.where`, or draft a rule for each branch"

Place = tuple[Node, str, int | None]
"""A call, one of its arguments, and a place in that if it is a list."""


@dataclass(frozen=True)
class Side:
    """The graph of one function. It has a placeholder for each input that is not a plain value."""

    module: GraphModule
    inputs: dict[Node, int]
    results: list[Node]

    @cached_property
    def facts(self) -> GraphFacts:
        return GraphFacts(self.module, Fakes(self.module), Context())

    @cached_property
    def nodes(self) -> list[Node]:
        """The calls that the results and the writes depend on."""
        facts = self.facts
        steps = [node for node in self.module.graph.nodes if blocks.is_step(node, facts)]
        ends = [*self.results, *filter(effects.written_by, steps)]
        needed = set(post_order(ends, lambda node: blocks.operands(node, facts)))
        return [node for node in steps if node in needed]

    def arguments(self) -> Iterator[tuple[Place, Any]]:
        """Every argument of every call: a tensor as its number, and a size as in the example."""
        order = {node: f"call {at}" for at, node in enumerate(self.nodes)}
        order |= {node: f"input {at}" for node, at in self.inputs.items()}

        def plain(leaf: Any) -> Any:
            held = self.facts.fakes.of(leaf) if isinstance(leaf, Node) else leaf
            is_tensor = isinstance(leaf, Node) and not isinstance(held, (*SYMBOLIC, int, float))
            if not is_tensor:
                return example_of(held)
            return order.get(leaf) or str(self.facts.constants.stored.get(leaf, held).tolist())

        for node in self.nodes:
            op = node.target
            named = dict(enumerate(node.args))
            if isinstance(op, OpOverload):
                named = schemas.by_name(op, node.args, node.kwargs)  # type: ignore[assignment]
            yield (node, "", None), str(op)
            for name, value in named.items():
                items = enumerate(value) if isinstance(value, list | tuple) else [(None, value)]
                yield from (((node, str(name), at), plain(item)) for at, item in items)
        yield from (((result, "", None), plain(result)) for result in self.results)


@dataclass(frozen=True)
class Trace:
    """`values` are what the functions got for `inputs`.

    `asked` are the conditions on sizes that their own code has branched on, and `needed` those
    that only the operators of `after` have.
    """

    inputs: Inputs
    values: list[Any]
    before: Side
    after: Side
    ledger: Ledger
    asked: list[Any]
    needed: list[Any]

    def arguments(self) -> list[tuple[Place, Any]]:
        return [*self.before.arguments(), *self.after.arguments()]

    @property
    def nodes(self) -> list[Node]:
        return [*self.before.nodes, *self.after.nodes]

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        """The inputs that `before` computes with, and so a match can find, by name."""
        side = self.before
        read = {arg for node in side.nodes for arg in blocks.operands(node, side.facts)}
        return {self.inputs[at].name: self.values[at] for x, at in side.inputs.items() if x in read}


def discover(pair: Pair) -> None:
    """Add the tensors that the functions capture to the pair's inputs."""

    def real_tensors(side: int) -> dict[int, Tensor]:
        symbols, watcher = Symbols(), Swapping()
        values = _values(pair.inputs, symbols, Ledger(), 0, is_symbolic=False)
        with contextlib.suppress(DraftError):  # the next trace reports it
            _traced(pair, side, values, symbols, watcher)
        return watcher.real

    for side in range(len(SIDES)):
        if first := real_tensors(side):
            # A tensor that is made anew in each call, as from an array, is not captured.
            pair.capture(side, [x for key, x in real_tensors(side).items() if key in first])


def trace(pair: Pair, inputs: Inputs, salt: int = 0, is_symbolic: bool = True) -> Trace:
    symbols, ledger = Symbols(), Ledger()
    values = _values(inputs, symbols, ledger, salt, is_symbolic)
    watcher = _Watcher(symbols)
    before = _traced(pair, 0, values, symbols, watcher)
    middle = len(symbols.guards())
    after = _traced(pair, 1, values, symbols, watcher)
    asked = watcher.asked()
    _compare_results(before, after)
    before, after = _without_passed_on(before, after)
    needed = [guard for guard in symbols.guards()[middle:] if guard not in asked]

    def open_ones(guards: list[Any]) -> list[Any]:
        return list(dict.fromkeys(g for g in map(symbols.current, guards) if g.free_symbols))

    return Trace(inputs, values, before, after, ledger, open_ones(asked), open_ones(needed))


def _values(
    inputs: Inputs, symbols: Symbols, ledger: Ledger, salt: int, is_symbolic: bool
) -> list[Any]:
    values = []
    for place, given in enumerate(inputs):
        value = given.example
        if given.role == "tensor":
            free = [at for at in range(len(given.shape)) if is_symbolic and at not in given.pinned]
            shape = [symbols.size(n) if at in free else n for at, n in enumerate(given.shape)]
            with undisturbed(), symbols.mode:
                value = torch.empty(shape, dtype=given.dtype, device=value.device)
        elif given.role == "scalar":
            value = ledger.variable(given.name, value, salt * len(inputs) + place)
        elif given.role == "size" and is_symbolic:
            value = symbols.size(value)
        values.append(value)
    return values


def _traced(pair: Pair, side: int, values: list[Any], symbols: Symbols, mode: Swapping) -> Side:
    places = [at for at, value in enumerate(values) if isinstance(value, Tensor | torch.SymInt)]

    def function(*traced: Any) -> list[Tensor]:
        given = dict(zip(places, traced, strict=True))
        return pair.call(side, [given.get(at, x) for at, x in enumerate(values)], mode, following)

    try:
        with (
            process.tracing(),
            process.without_warnings(),
            undisturbed(),
            symbols.mode,
            enable_python_dispatcher(),
        ):
            # Each side gets its own tensors, as an in-place call may change a shape.
            own = [x.clone() if isinstance(x := values[at], Tensor) else x for at in places]
            module = make_fx(function, pre_dispatch=True)(*own)
    except DraftError:
        raise
    except tracing.DATA_DEPENDENT as error:
        message = f"the control flow of `{SIDES[side]}` depends on the data in a tensor"
        raise DraftError(f"{message}{_where(error)}. {_HINT}") from error
    except Exception as error:
        reason = described(error)
        raise DraftError(f"`{SIDES[side]}` cannot be traced{_where(error)}: {reason}") from error
    _tidy(module, SIDES[side])
    placeholders = module.graph.find_nodes(op="placeholder")
    results = pytree.tree_leaves(module.graph.output_node().args)
    return Side(module, dict(zip(placeholders, places, strict=True)), results)


def _tidy(module: GraphModule, side: str) -> None:
    for node in list(module.graph.nodes):
        if node.target is tracing.SET_GRAD_ENABLED:
            module.graph.erase_node(node)
        elif node.target is torch.ops.aten.alias.default or _is_whole_slice(node):
            node.replace_all_uses_with(node.args[0])
            module.graph.erase_node(node)
        elif node.target is torch.ops.aten.type_as.default:  # so that its dtype can be a variable
            node.target = torch.ops.aten.to.dtype
            node.args = node.args[0], node.meta["val"].dtype
        elif node.target in tracing.READS_A_NUMBER and node.users:
            raise DraftError(
                f"`{side}` depends on the data in a tensor, which it reads as a Python number. "
                "Keep the value a tensor, or pass the number as an argument"
            )
        elif effects.higher_order_name(node):
            raise DraftError(f"`{side}` has control flow, `{title(node)}`. {_HINT}")
        elif effects.is_opaque(node):
            raise DraftError(f"`{side}` calls `{title(node)}`, which no rule can")


def _is_whole_slice(node: Node) -> bool:
    """Indexing makes one for each `:` on a symbolic size."""
    return node.target is torch.ops.aten.slice.Tensor and node.args[2:] == (0, sys.maxsize)


def _where(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    own = [f for f in frames if not f.filename.startswith(_LIBRARIES) and f.filename[:5] != "<eval"]
    if not own:
        return ""
    quote = f", `{own[-1].line}`" if own[-1].line else ""
    return f" ({os.path.basename(own[-1].filename)}:{own[-1].lineno}{quote})"


def _compare_results(before: Side, after: Side) -> None:
    """Comparing two sizes also makes them one symbol, as a rule has to say that they are."""
    old, new = ([side.facts.fakes.of(node) for node in side.results] for side in (before, after))
    if len(old) != len(new):
        tensors = "tensor" if len(old) == 1 else "tensors"
        raise DraftError(f"`before` returns {len(old)} {tensors}, and `after` {len(new)}")
    for at, (a, b) in enumerate(zip(old, new, strict=True), 1):
        which = f"result {at}" if len(old) > 1 else "the result"
        shapes = [list(map(example_of, x.shape)) for x in (a, b)]
        if None in (*shapes[0], *shapes[1]):
            raise DraftError(f"the shape of {which} depends on the data, so it cannot be checked")
        for what, was, now in (("shape", *shapes), ("dtype", a.dtype, b.dtype)):
            if was != now:
                raise DraftError(f"{which} has {what} {was} in `before`, and {now} in `after`")
        if a.shape != b.shape:
            raise DraftError(f"{which} differs in shape")


def _without_passed_on(before: Side, after: Side) -> tuple[Side, Side]:
    """An input that both functions return as it is needs no replacing."""
    pairs = zip(before.results, after.results, strict=True)
    kept = [(a, b) for a, b in pairs if before.inputs.get(a, -1) != after.inputs.get(b)]
    old, new = [a for a, _ in kept], [b for _, b in kept]
    return replace(before, results=old), replace(after, results=new)


class _Watcher(Swapping):
    """Tells the guards of the operators from those of the code around them, and notes its names."""

    def __init__(self, symbols: Symbols) -> None:
        super().__init__()
        self._symbols, self._of_operators = symbols, set[int]()

    def asked(self) -> list[Any]:
        return [g for at, g in enumerate(self._symbols.guards()) if at not in self._of_operators]

    def run(self, func: Any, args: Any, kwargs: Any) -> Any:
        frame = inspect.currentframe()
        while frame and frame.f_code.co_filename.startswith(_LIBRARIES):
            frame = frame.f_back
        for name, value in frame.f_locals.items() if frame else ():
            if isinstance(value, Tensor) and (node := tracing.node_of(value)):
                node.meta.setdefault(blocks.LOCAL, name)
        if args and isinstance(args[0], Tensor) and getattr(func, "__name__", "") in _IDLE_AT_TIMES:
            args = torch.ops.aten.alias.default(args[0]), *args[1:]
        start = len(self._symbols.guards())
        try:
            if func is not torch.nn.functional.scaled_dot_product_attention:
                return func(*args, **kwargs)
            with sdpa_kernel(SDPBackend.MATH):  # to choose another, PyTorch compares sizes
                return func(*args, **kwargs)
        finally:
            self._of_operators.update(range(start, len(self._symbols.guards())))
