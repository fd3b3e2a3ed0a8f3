"""Calls that compute a symbolic size at run time, from the values that introduce its symbols."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node

from rewrite.compat.symbols import functions
from rewrite.engine.graph.fakes import Fakes
from rewrite.ops.shapes import expression
from rewrite.values import Built, Declined, Value

_OPERATORS = (
    (sympy.Add, operator.add),
    (sympy.Mul, operator.mul),
    (functions.FloorDiv, operator.floordiv),
    ((functions.Mod, functions.PythonMod, sympy.Mod), operator.mod),
    ((functions.Max, sympy.Max), torch.sym_max),
    ((functions.Min, sympy.Min), torch.sym_min),
    ((functions.FloatTrueDiv, functions.IntTrueDiv), operator.truediv),
    (functions.FloatPow, operator.pow),
)
_UNARY = {"ToFloat": torch.sym_float, "OpaqueUnaryFn_sqrt": torch.sym_sqrt}
_UNARY |= {"CeilToInt": math.ceil, "FloorToInt": math.floor, "TruncToInt": math.trunc}


class SizeNodes:
    """For a size such as `2 * s0`, the calls that compute it from the inputs of the graph."""

    def __init__(self, graph: Graph, fakes: Fakes) -> None:
        self._graph, self._fakes = graph, fakes

    @functools.cached_property
    def _sources(self) -> dict[sympy.Expr, Value]:
        sources: dict[sympy.Expr, Value] = {}
        for node in self._graph.nodes:
            parent = node.args[0] if node.target is operator.getitem else node
            if node.op != "placeholder" and not _binds(node) and not _binds(parent):
                continue
            held = self._fakes.of(node)
            if isinstance(held, torch.SymInt):
                sources.setdefault(expression(held), node)
            for axis, size in enumerate(held.shape if isinstance(held, torch.Tensor) else ()):
                if isinstance(size, torch.SymInt):
                    query = Built(torch.ops.aten.sym_size.int, (node, axis), {}, {"val": size})
                    sources.setdefault(expression(size), query)
        return sources

    def computing(self, size: Any) -> Value | float:
        wanted = expression(size)
        if wanted.is_Integer or wanted.is_Float:
            return int(wanted) if wanted.is_Integer else float(wanted)
        if unary := _UNARY.get(type(wanted).__name__):
            return self._call(unary, self.computing(wanted.args[0]))
        if wanted in self._sources:
            return self._sources[wanted]
        for kinds, function in _OPERATORS:
            if isinstance(wanted, kinds):
                return self._reduce(function, *map(self.computing, wanted.args))
        if isinstance(wanted, sympy.Pow) and wanted.exp.is_Integer and wanted.exp > 0:
            return self._reduce(operator.mul, *[self.computing(wanted.base)] * int(wanted.exp))
        for known, source in self._sources.items() if wanted.is_Symbol else ():
            offset, term = known.as_coeff_Add()  # an input may have the size `2 * n + 1`
            factor, symbol = term.as_coeff_Mul()
            if symbol == wanted:
                shifted = self._reduce(operator.sub, source, int(offset))
                return self._reduce(operator.floordiv, shifted, int(factor))
        raise Declined("size", f"the graph has no way to compute the size {wanted}")

    def _reduce(self, function: Any, *operands: Value | float) -> Value | float:
        return functools.reduce(functools.partial(self._call, function), operands)

    def _call(self, function: object, *args: Value | float) -> Value:
        return Built(function, args, {}, {"val": self._fakes.run(function, args, {})})


def _binds(node: Any) -> bool:
    return isinstance(node, Node) and bool(node.meta.get("unbacked_bindings"))
