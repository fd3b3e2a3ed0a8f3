"""Where a trace does not hold at a dynamic size of 0 or 1.

The tracer takes each such size to be at least 2, and answers `if length > 1` with no guard. The
exported program still accepts 0 and 1.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_false, statically_known_true

from rewrite.compat.process import replaced
from rewrite.compat.tracers.tracing import example_of
from rewrite.compiler.terms import post_order
from rewrite.frontends.export.capture.layouts import squeezed_sizes
from rewrite.frontends.export.capture.reads import is_model_code
from rewrite.frontends.export.capture.state import MISSING
from rewrite.frontends.subgraphs import all_nodes
from rewrite.ops.shapes import expression

aten = torch.ops.aten

MAX_TRACES = 3
"""Further traces, to learn whether the other branches give the same graph."""

_SYMBOLIC = torch.SymInt | torch.SymFloat
_SQUEEZES = (aten.squeeze, aten.squeeze_, aten.squeeze_copy)
_ANY_RANK = (aten.to, aten.contiguous, aten.alias, aten.detach, aten._assert_tensor_metadata)

Values = Mapping[sympy.Symbol, int]


class Condition(NamedTuple):
    """A comparison of sizes, and the answer that a trace got."""

    compare: Callable[[Any, Any], Any]
    left: Any
    right: Any
    answer: bool

    def settled(self) -> Condition:
        """In sympy, with the symbols that are left now that the trace has found some equal."""
        return self._replace(left=expression(self.left), right=expression(self.right))

    @property
    def symbols(self) -> set[sympy.Symbol]:
        return self.left.free_symbols | self.right.free_symbols

    def holds(self, values: Values) -> bool:
        known = {symbol: sympy.Integer(values[symbol]) for symbol in self.symbols}
        with contextlib.suppress(ZeroDivisionError, TypeError):
            sides = self.left.xreplace(known), self.right.xreplace(known)
            return bool(self.compare(*sides)) == self.answer
        return False


def sizes_of(inputs: Sequence[Any]) -> Iterator[tuple[int, int | None, Any]]:
    """The dynamic sizes of fake inputs, with their positions and axes. A number has no axis."""
    for at, value in enumerate(inputs):
        sizes = enumerate(value.shape) if isinstance(value, torch.Tensor) else [(None, value)]
        yield from ((at, axis, size) for axis, size in sizes if isinstance(size, torch.SymInt))


@contextlib.contextmanager
def comparisons(inputs: Sequence[Any], ones: Iterable[Any]) -> Iterator[list[Condition]]:
    """Collect the comparisons that the model makes and the tracer decides by itself.

    They are answered as if the sizes at `ones`, each a position and an axis, were 1.
    """
    found: list[Condition] = []
    sizes = [(size, (at, axis) in set(ones)) for at, axis, size in sizes_of(inputs)]

    def answer(caller: Any, usual: Any, compare: Any, left: Any, right: Any = MISSING) -> Any:
        result = usual(left) if right is MISSING else usual(left, right)
        right = 0 if right is MISSING else right
        if not (is_model_code(caller) and isinstance(right, _SYMBOLIC | int | float)):
            return result
        if result is NotImplemented or not (
            statically_known_true(result) or statically_known_false(result)
        ):
            return result
        condition = Condition(compare, left, right, statically_known_true(result))
        values = {expression(size): 1 if is_one else example_of(size) for size, is_one in sizes}
        if ones and condition.settled().symbols <= values.keys():
            result = condition.settled()._replace(answer=True).holds(values)
            condition = condition._replace(answer=result)
        found.append(condition)
        return result

    def method(usual: Any, compare: Any) -> Callable[..., Any]:
        return lambda *operands: answer(sys._getframe(1), usual, compare, *operands)

    with contextlib.ExitStack() as stack:
        for kind in (torch.SymInt, torch.SymFloat) if sizes else ():
            for name in ("eq", "ne", "lt", "le", "gt", "ge", "bool"):
                compare, usual = getattr(operator, name, operator.ne), getattr(kind, f"__{name}__")
                stack.enter_context(replaced(kind, f"__{name}__", method(usual, compare)))
        yield found


class Lengths:
    """Tells for which small sizes a program is what the model does."""

    def __init__(
        self, program: ExportedProgram, inputs: Sequence[Any], read: Sequence[Any]
    ) -> None:
        """`read` are the squeezed sizes on which a rank that the model has read depends."""
        self._places: list[tuple[int, int | None, sympy.Symbol]] = []
        self._sources: dict[sympy.Symbol, tuple[int, int | None, int, int]] = {}
        self._examples: dict[sympy.Symbol, int] = {}
        self._ranges = program.range_constraints
        for at, axis, size in sizes_of(inputs):
            if len(symbols := (formula := expression(size)).free_symbols) == 1:
                (symbol,) = symbols  # a derived size is linear in it
                offset = int(formula.subs(symbol, 0))
                factor = int(formula.subs(symbol, 1)) - offset
                self._places.append((at, axis, symbol))
                self._sources.setdefault(symbol, (at, axis, factor, offset))
                self._examples[symbol] = ((example_of(size) or 2) - offset) // factor
        assumed = [Condition(operator.ne, size, 1, True) for size in read]
        for node in all_nodes(program.graph_module):
            assumed += _assumed(node, program.graph)
        self.always = self._doubtful(assumed)
        self._paths: list[list[Condition]] = [[]]
        self._blame = functools.lru_cache(64)(self._find_blame)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_blame": self._find_blame}  # a cache cannot be pickled

    def _doubtful(self, conditions: Iterable[Condition]) -> list[Condition]:
        """Those that are about the inputs' sizes, and fail for some small ones."""
        settled = dict.fromkeys(condition.settled() for condition in conditions)
        return [
            condition
            for condition in settled
            if condition.symbols <= self._sources.keys()
            and not all(map(condition.holds, self._cases(condition.symbols, (0, 1))))
        ]

    def _cases(self, symbols: Iterable[sympy.Symbol], small: Sequence[int]) -> Iterator[Values]:
        ordered = sorted(symbols, key=str)
        # Export checks a lower bound only if it is above 2.
        free = [s for s in ordered if s not in self._ranges or self._ranges[s].lower <= 2]
        for values in itertools.product(*([self._examples[s], *small] for s in free[:6])):
            yield self._examples | dict(zip(free, values, strict=False))

    def explore(
        self, first: list[Condition], trace: Callable[[list[Any]], tuple[bool, list[Condition]]]
    ) -> None:
        """`trace` takes some sizes for 1, and says whether that gave the same graph, and how."""
        self._paths = [self._doubtful(first)]
        tried = list(self._paths)
        while len(tried) <= MAX_TRACES:
            symbols = {s for path in tried for condition in path for s in condition.symbols}
            untried = (case for case in self._cases(symbols, (1,)) if not _follows(case, tried))
            if (case := next(untried, None)) is None:
                break
            is_same, path = trace([(at, axis) for at, axis, s in self._places if case[s] == 1])
            if not _follows(case, [path := self._doubtful(path)]) or not path:
                path = [Condition(operator.eq, s, sympy.Integer(case[s]), True) for s in symbols]
            tried.append(path)
            self._paths += [tried[-1]] * is_same

    def misfit(self, inputs: Sequence[Any]) -> int | None:
        """The position of an input with a size at which the program does not hold."""
        if not (self.always or self._paths[0]):
            return None
        values = tuple(
            ((inputs[at] if axis is None else inputs[at].shape[axis]) - offset) // factor
            for at, axis, factor, offset in self._sources.values()
        )
        return self._blame(values) if min(values) < 2 else None

    def _find_blame(self, sizes: tuple[int, ...]) -> int | None:
        values = dict(zip(self._sources, sizes, strict=True))
        needed = self.always if _follows(values, self._paths) else self.always + self._paths[0]
        failed = (condition for condition in needed if not condition.holds(values))
        small = (s for condition in failed for s in sorted(condition.symbols, key=values.get))  # type: ignore[arg-type]
        return next((self._sources[symbol][0] for symbol in small), None)

    def refused(self) -> Iterator[tuple[int, int | None, int]]:
        """Each position, axis and size at which the program fails while the others are large."""
        for symbol, (at, axis, factor, offset) in self._sources.items():
            for value in (0, 1):
                if self._find_blame(tuple((self._examples | {symbol: value}).values())) is not None:
                    yield at, axis, factor * value + offset


def _follows(values: Values, paths: Iterable[list[Condition]]) -> bool:
    return any(all(condition.holds(values) for condition in path) for path in paths)


def _assumed(node: Any, outermost: Graph) -> Iterator[Condition]:
    """What the shape of a call's result takes for granted."""
    if getattr(node.target, "overloadpacket", None) in _SQUEEZES:
        if node.graph is not outermost or _needs_rank(node):
            for size in squeezed_sizes(node.args[0].meta["val"], *node.args[1:], **node.kwargs):
                yield Condition(operator.ne, size, 1, True)
    elif node.target is aten.slice.Tensor:  # as in `x[-2:]`
        for size, kept in zip(node.args[0].meta["val"].shape, node.meta["val"].shape, strict=True):
            if expression(kept) == 2:
                yield Condition(operator.ge, size, 2, True)


def _needs_rank(squeeze: Node) -> bool:
    """Whether its result reaches a call that is not pointwise."""
    reached = post_order(squeeze.users, lambda node: list(node.users))
    return not all(
        node.op == "output"
        or torch.Tag.pointwise in getattr(node.target, "tags", ())
        or getattr(node.target, "overloadpacket", None) in _ANY_RANK
        for node in reached
    )
