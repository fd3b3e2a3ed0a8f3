"""The text that `rewrite show` prints: each fragment as a rule that lacks only its replacement."""

from __future__ import annotations

import contextlib
import itertools
import linecache
import operator
import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from rewrite.compat.functional import is_functional
from rewrite.compat.graphs import copy_graph
from rewrite.diagnostics import RuleError, printable
from rewrite.dsl.printer import print_expression
from rewrite.dsl.syntax import Expression
from rewrite.engine.graph.facts import Context, GraphFacts
from rewrite.engine.graph.fakes import Fakes
from rewrite.engine.match.index import Index
from rewrite.engine.match.matcher import Matcher
from rewrite.engine.match.matches import matches
from rewrite.engine.report import Place, frames_of
from rewrite.patterns.loader import parse
from rewrite.tools.printer import blocks, expressions, rule_text
from rewrite.tools.printer.blocks import Writer
from rewrite.tools.printer.calls import Style
from rewrite.tools.printer.expressions import Names, Numbers, Unspellable
from rewrite.tools.show import regions
from rewrite.tools.show.regions import NothingToShow
from rewrite.values import Declined

DEPTH = 3
PLACEHOLDER = "# replace: return ..."
_MAX_QUOTE = 120
_MAX_TRIED = 400  # steps; the time to compile a rule grows with the square of its length


def listing(
    program: ExportedProgram,
    module: str | None = None,
    at: str | None = None,
    depth: int = DEPTH,
) -> str:
    """The whole graph, the calls of a `module`, or those around the call `at`."""
    graphs = [g for g in copy_graph(program.graph_module).modules() if isinstance(g, GraphModule)]
    context = Context(is_functional=is_functional(program))
    every = [GraphFacts(g, Fakes(g, program.range_constraints), context) for g in graphs]
    chosen = [node for facts in every for node in facts.graph.nodes if blocks.is_step(node, facts)]
    if not chosen:
        raise NothingToShow("the graph has no calls")
    if module:
        chosen = regions.under(module, chosen)
    if at:
        chosen = list(regions.around(regions.at(at, chosen), depth, set(chosen)))
    specs = program.graph_signature.input_specs
    stored = {spec.arg.name: spec.target for spec in specs if spec.target}
    titles, parts = Names(), []
    wish = (at or module or "graph").rpartition("/")[2].replace(".py:", "_")
    for facts in every:
        with facts.fakes.session():
            own = sorted(node for node in chosen if node.graph is facts.graph)
            found = [
                (node, rule_text.comment(f"{Place.of(node)}: no rule can match {why}."))
                for node in own
                if (why := regions.obstacle(node, facts))
            ]
            for fragment in regions.fragments(own, facts, module):
                title = titles.fresh(_last_parts(wish))
                found.append((fragment[-1], _Listing(fragment, facts, stored).rule(title)))
        parts += ["\n".join(lines) for _, lines in sorted(found, key=operator.itemgetter(0))]
    return "\n\n".join(parts) + "\n"


def _last_parts(path: str) -> str:
    """The last part of a module's path that is a word, and the numbers after it."""
    parts = path.split(".")
    start = max((at for at, part in enumerate(parts) if not part.isdecimal()), default=None)
    return "_".join(["module", *parts] if start is None else parts[start:])


def _source_line(node: Node) -> str:
    for path, number in frames_of(node, own=True)[-1:]:
        quote = linecache.getline(path, number).strip()[:_MAX_QUOTE]
        return f"{os.path.basename(path)}:{number}{': ' * bool(quote)}{quote}"
    return ""


class _OpenNumbers(Numbers):
    """A match may leave open what cannot be written, or what it could not compare."""

    def one(self, value: Any) -> Expression:
        if not isinstance(value, torch.SymFloat | torch.SymBool):
            with contextlib.suppress(Unspellable):
                return super().one(value)
        return expressions.name("_")


class _Listing(Writer):
    """Writes one fragment as a rule, with the type and the origin of each step."""

    def __init__(self, nodes: list[Node], facts: GraphFacts, stored: Mapping[str, str]) -> None:
        inside = set(nodes)
        read = (arg for node in nodes for arg in blocks.operands(node, facts))
        inputs = list(dict.fromkeys(arg for arg in read if arg not in inside))
        names = Names(blocks.needed_names(nodes))
        paths = {node: stored[node.name].split(".") for node in inputs if node.name in stored}
        columns = zip(*(path[:-1] for path in paths.values()), strict=False)
        shared = len(list(itertools.takewhile(lambda parts: len(set(parts)) == 1, columns)))
        wishes = {node: "_".join(path[shared:]) for node, path in paths.items()}
        self._params = {node: names.fresh(wishes.get(node, node.name)) for node in inputs}
        names.taken.update(expressions.LINE_KEYWORDS)
        # Each dynamic size that is a whole axis of an input gets a name.
        sizes = (size for x in map(facts.fakes.tensor, inputs) if x is not None for size in x.shape)
        symbols = dict.fromkeys(filter(None, map(expressions.symbol_of, sizes)))
        numbers = _OpenNumbers({symbol: names.first_free("BLSNMKP", "N") for symbol in symbols})
        super().__init__(facts, Style(numbers, is_match=True), names, self._params.__getitem__)
        self._nodes, self._last_origin = nodes, ("", "")

    def rule(self, title: str) -> list[str]:
        results = regions.results(self._nodes, self._facts)
        params = [f"{name}: {self._type(node) or 'Tensor'}" for node, name in self._params.items()]
        self.write(self._nodes, results)
        lines = [*rule_text.head(title, params), *rule_text.block("match", self.lines)]
        note = "This is too long to have been tried as a match. See --module and --at."
        if len(self.values) - len(results) <= _MAX_TRIED:
            note = self._why_unmatched(lines, len(results))
        return [*rule_text.comment(note), *lines, rule_text.INDENT + PLACEHOLDER]

    def text_of(self, node: Node, names: str, value: str, is_statement: bool) -> list[str]:
        if not is_statement and (declared := self._type(node)):
            names = f"{names}: {declared}"
        origin = Place.of(node).module, _source_line(node)
        news = ", ".join(part for part in origin if part and part not in self._last_origin)
        self._last_origin = origin
        lines = super().text_of(node, names, value, is_statement)
        return [f"# {printable(news)}".rstrip(), *lines] if news else lines

    def _type(self, node: Node) -> str:
        if (tensor := self._facts.fakes.tensor(node)) is None:
            return ""
        sizes = self._style.numbers.shape(tensor.shape)
        return print_expression(expressions.indexed(expressions.constant(tensor.dtype), *sizes))

    def _why_unmatched(self, lines: Sequence[str], results: int) -> str:
        """Try the text on the graph, so that it is never offered in vain without a word."""
        stand_in = ", ".join(["zeros([1])"] * results) if results else "[]"
        try:
            (rule,) = parse("\n".join([*lines, f"{rule_text.INDENT}replace: return {stand_in}\n"]))
        except RuleError as error:
            return f"This does not load as it is: {error.message}."
        index = Index([rule], self._facts)
        for node in reversed(self._nodes):
            try:
                if rule in index.rules_at(node) and any(matches(Matcher(rule, index), node)):
                    return ""
            except Declined as limit:
                return f"This is too much for one match: {limit}. Take a part of it."
        return "This does not match as a whole. Take a part of it, with fewer results."
