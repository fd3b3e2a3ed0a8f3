"""The text that `rewrite show` prints: each fragment as a rule that lacks only its replacement."""

from __future__ import annotations

import itertools
import linecache
import operator
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from rewrite.compat.functional import is_functional
from rewrite.compat.graphs import copy_graph
from rewrite.compiler.builtins import constants
from rewrite.diagnostics import RuleError
from rewrite.dsl.printer import print_expression
from rewrite.engine.graph.facts import Context, GraphFacts
from rewrite.engine.graph.fakes import Fakes
from rewrite.engine.match.index import Index
from rewrite.engine.match.matcher import Matcher
from rewrite.engine.match.matches import matches
from rewrite.engine.report import Place, frames_of
from rewrite.patterns.loader import parse
from rewrite.tools.printer import blocks, expressions, rule_text
from rewrite.tools.printer.blocks import Line, Writer
from rewrite.tools.printer.calls import Style
from rewrite.tools.printer.expressions import Names, Numbers, Unspellable
from rewrite.tools.show import regions
from rewrite.tools.show.regions import Fragment, NothingToShow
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
                found.append((fragment.nodes[-1], _Listing(fragment, facts, stored).rule(title)))
        parts += ["\n".join(lines) for _, lines in sorted(found, key=operator.itemgetter(0))]
    return "\n\n".join(parts) + "\n"


def _last_parts(path: str) -> str:
    """The last part of a module's path that is a word, and the numbers after it."""
    parts = path.split(".")
    start = max((at for at, part in enumerate(parts) if not part.isdecimal()), default=None)
    return "_".join(["module", *parts] if start is None else parts[start:])


class _Listing:
    def __init__(self, fragment: Fragment, facts: GraphFacts, stored: Mapping[str, str]) -> None:
        self._fragment, self._facts = fragment, facts
        inside = set(fragment.nodes)
        read = (arg for node in fragment.nodes for arg in blocks.operands(node, facts))
        inputs = list(dict.fromkeys(arg for arg in read if arg not in inside))
        self._names = Names([*blocks.namespaces(fragment.nodes), *constants.CONSTANTS])
        paths = [stored[node.name].split(".") for node in inputs if node.name in stored]
        columns = zip(*(path[:-1] for path in paths), strict=False)
        shared = len(list(itertools.takewhile(lambda parts: len(set(parts)) == 1, columns)))
        self._inputs: dict[Node, str] = {}
        for node in inputs:
            own = stored.get(node.name, "").split(".")[shared:]
            self._inputs[node] = self._names.fresh("_".join(own) or node.name)
        self._names.taken.update(expressions.LINE_KEYWORDS)
        self._last: list[str] = []
        self._numbers = self._sizes(inputs)

    def _sizes(self, nodes: Sequence[Node]) -> Numbers:
        """A name for each dynamic size that is a whole axis of one of these tensors."""
        tensors = (self._facts.fakes.tensor(node) for node in nodes)
        sizes = (size for x in tensors if x is not None for size in x.shape)
        symbols = dict.fromkeys(filter(None, map(expressions.symbol_of, sizes)))
        return Numbers({symbol: self._names.first_free("BLSNMKP", "N") for symbol in symbols})

    def rule(self, title: str) -> list[str]:
        style = Style(self._numbers, is_match=True)
        writer = Writer(self._facts, style, self._names, self._inputs.__getitem__)
        body = writer.block(self._fragment.nodes, self._fragment.results)
        typed = ((name, self._type(node)) for node, name in self._inputs.items())
        lines = rule_text.head(title, [f"{name}: {text or 'Tensor'}" for name, text in typed])
        lines += rule_text.block("match", body, self._type_of_step, self._notes)
        note = "This is too long to have been tried as a match. See --module and --at."
        if len(body.lines) <= _MAX_TRIED:
            note = self._why_unmatched(lines, len(body.results))
        return [*rule_text.comment(note), *lines, rule_text.INDENT + PLACEHOLDER]

    def _type(self, node: Node) -> str:
        if (tensor := self._facts.fakes.tensor(node)) is None:
            return ""
        sizes = map(self._size, tensor.shape)
        return print_expression(expressions.indexed(expressions.constant(tensor.dtype), *sizes))

    def _size(self, size: Any) -> Any:
        try:
            return self._numbers.one(size)
        except Unspellable:
            return expressions.name("_")

    def _type_of_step(self, line: Line) -> str:
        return "" if line.is_statement else self._type(line.node)

    def _notes(self, line: Line) -> Iterator[str]:
        """The module and the line of source, each where it changes."""
        notes = [Place.of(line.node).module, ""]
        for path, number in frames_of(line.node, own=True)[-1:]:
            quote = linecache.getline(path, number).strip()[:_MAX_QUOTE]
            notes[1] = f"{os.path.basename(path)}:{number}{': ' * bool(quote)}{quote}"
        if notes[1] and notes[1] not in self._last:
            yield notes[1] if notes[0] in (*self._last, "") else f"{notes[0]}, {notes[1]}"
        elif notes[0] and notes[0] not in self._last:
            yield notes[0]
        self._last = notes

    def _why_unmatched(self, lines: Sequence[str], results: int) -> str:
        """Try the text on the graph, so that it is never offered in vain without a word."""
        stand_in = ", ".join(["zeros([1])"] * results) if results else "[]"
        try:
            (rule,) = parse("\n".join([*lines, f"{rule_text.INDENT}replace: return {stand_in}\n"]))
        except RuleError as error:
            return f"This does not load as it is: {error.message}."
        index = Index([rule], self._facts)
        for node in reversed(self._fragment.nodes):
            try:
                if rule in index.rules_at(node) and any(matches(Matcher(rule, index), node)):
                    return ""
            except Declined as limit:
                return f"This is too much for one match: {limit}. Take a part of it."
        return "This does not match as a whole. Take a part of it, with fewer results."
