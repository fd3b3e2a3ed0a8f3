"""Change one operator, constant, axis or condition at a time, and count what `verify` finds.

    python benchmarks/mutants.py [--per-rule N] [--jobs N] [--match TEXT]

The rules are the built-in ones and those of examples/passes. A mutant of a pattern is tested with
the rules that use it, up to the five smallest, since it may be wrong for only one of them. To save
time, `verify` then aims only at that pattern's cases.
For a rule as large as `attention`, it aims only at the rule's own `maybe` steps.

A mutant may be right, since a rule can be made narrower, or say the same in another way. Those are
listed in mutants_right.txt with their reasons, and left out. The exit status is 1 unless 97% of the
others fail.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import random
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import torch

from rewrite.compiler import terms
from rewrite.diagnostics import RuleError, Span
from rewrite.dsl import parser, source, syntax
from rewrite.dsl.printer import print_expression
from rewrite.patterns import loader
from rewrite.tools.generate.cases import alternatives
from rewrite.tools.verify.api import verdict_on

HERE = Path(__file__).parent
PASSES = HERE.parent / "examples" / "passes"
sys.path.insert(0, str(PASSES))
import ports  # noqa: E402, F401  (registers the operators that the passes call)

TARGET = 0.97
MAX_CASES, MAX_RULES = 60, 5
# `verify` has no ranks to try these on, and one file repeats another.
LEFT_OUT = ("micro_pipeline_tp", "sequence_parallel", "rms_norm_quant_functionalized")
SIGNS = {"+": "-", "-": "+", "*": "/", "/": "*", "//": "*", "%": "//", "**": "*"}
TESTS = {"==": "!=", "!=": "==", "<": ">=", "<=": ">", ">": "<=", ">=": "<", "and": "or"}
TESTS |= {"in": "not in", "not in": "in", "is": "is not", "is not": "is"}
PAIRS = (
    "exp:log sqrt:rsqrt sigmoid:tanh relu:silu erf:erfc amax:amin max:min maximum:minimum mean:sum "
    "softmax:log_softmax cos:sin real:imag clamp_min:clamp_max zeros_like:ones_like any:all "
    "logical_and:logical_or new_zeros:new_ones square:abs reciprocal:neg gelu:silu "
    "hardswish:hardsigmoid cumsum:cumprod True:False"
)
NAMES = {a: b for pair in PAIRS.split() for a, b in (pair.split(":"), pair.split(":")[::-1])}


@dataclass(frozen=True)
class Mutant:
    file: str
    owner: str
    is_rule: bool
    kind: str
    line: str
    """As it is after the change."""
    text: str

    @property
    def title(self) -> str:
        return f"{Path(self.file).stem}.{self.owner}: {self.line}"


def changes(node: Any, is_test: bool = False) -> Iterator[tuple[str, Span, str]]:
    """Each kind of change, its place, and the new text."""
    show = print_expression
    if isinstance(node, syntax.Type | syntax.Param):
        return
    if isinstance(node, syntax.Binary) and node.operator in (SIGNS | TESTS):
        other = syntax.Binary(node.span, node.left, (SIGNS | TESTS)[node.operator], node.right)
        yield "condition" if is_test else "operator", node.span, f"({show(other)})"
    elif isinstance(node, syntax.Unary) and isinstance(node.operand, syntax.Number):
        yield "axis", node.span, f"-{node.operand.text} - 1" if "." in node.operand.text else "0"
        return
    elif isinstance(node, syntax.Unary):
        yield "condition" if is_test else "operator", node.span, f"({show(node.operand)})"
    elif isinstance(node, syntax.Number):
        text = str(int(node.text) + 1) if node.text.isdigit() else repr(float(node.text) * 1.25)
        yield "constant", node.span, text
    elif isinstance(node, syntax.Name) and node.text in NAMES:
        yield "constant" if node.text[0].isupper() else "operator", node.span, NAMES[node.text]
    for field in fields(node) if isinstance(node, syntax.Syntax) else ():
        value = getattr(node, field.name)
        if field.name in ("decorators", "names") or (
            field.name == "name" and not isinstance(node, syntax.Attribute)
        ):
            continue
        is_condition = field.name == "test" and isinstance(node, syntax.Require | syntax.Case)
        if is_condition and value:
            yield "condition", value.span, "True"
        for part in value if isinstance(value, tuple) else [value]:
            yield from changes(part, is_test or is_condition)


def mutants(path: Path, per_rule: int) -> Iterator[Mutant]:
    text = source.from_file(path)
    for item in parser.parse_source(text).items:
        if isinstance(item, syntax.Rule | syntax.Pattern):
            found = list(changes(item))
            random.Random(f"{path.name} {item.name.text}").shuffle(found)
            for kind, span, new in found[:per_rule]:
                lines = list(text.lines)
                line = lines[span.line - 1][: span.column - 1] + new
                line += lines[span.end_line - 1][span.end_column - 1 :]
                lines[span.line - 1 : span.end_line] = [line]
                owner = item.name.text, isinstance(item, syntax.Rule)
                yield Mutant(str(path), *owner, kind, line.strip(), "\n".join(lines))


def verdict(mutant: Mutant) -> str:
    if mutant.title in judged_right():
        return "right"
    torch.set_num_threads(1)
    path = Path(mutant.file)
    with tempfile.TemporaryDirectory() as folder:
        copies = [Path(shutil.copy(file, folder)) for file in path.parent.glob("*.rules")]
        Path(folder, path.name).write_text(mutant.text)
        files = loader.Loader()
        try:
            rules = list(files.rules(Path(folder, path.name)))
            if path.parent == loader.LIBRARY and not mutant.is_rule:
                users = [copy for copy in copies if f"from {path.stem} import" in copy.read_text()]
                rules += [rule for copy in sorted(users) for rule in files.rules(copy)]
        except RuleError:
            return "does not load"

    def changed_in(rule: terms.Rule) -> list[Any]:
        owners = [rule] if mutant.is_rule else terms.patterns_used(*rule.outputs)
        named = (owner for owner in owners if owner.name == mutant.owner)
        return [owner for owner in named if Path(owner.span.source.name).name == path.name]

    if not (affected := list(filter(changed_in, rules))):
        return "does not load"
    for rule in sorted(affected, key=lambda rule: len(alternatives(rule)))[:MAX_RULES]:
        if (status := status_of(rule, changed_in(rule)[0])) != "tested":
            return status
    return "missed"


def status_of(rule: terms.Rule, owner: Any) -> str:
    if owner is rule and len(alternatives(rule)) <= MAX_CASES:
        return verdict_on(rule).status
    bodies = rule.outputs if owner is rule else [case.body for case in owner.cases]
    inside = {owner, *terms.walk(*bodies)}
    return verdict_on(rule, aims=[aim for aim in alternatives(rule) if aim.owner in inside]).status


def judged_right() -> dict[str, str]:
    lines = (HERE / "mutants_right.txt").read_text().splitlines()
    entries = [line for line in lines if line and not line.startswith("#")]
    return {
        title: reason.strip() for title, reason in zip(entries[::2], entries[1::2], strict=True)
    }


def main() -> int:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--per-rule", type=int, default=2, help="mutants of each rule or pattern")
    options.add_argument("--jobs", type=int, default=1)
    options.add_argument("--match", default="", help="only the mutants whose title holds this")
    options.add_argument("--json", type=Path, default=HERE / "results/mutants.json")
    given = options.parse_args()
    # Every file sees the spellings, so a changed copy of those would go unused.
    paths = [*loader.library_files()[1:], *sorted(PASSES.glob("*.rules"))]
    every = [
        m for path in paths if path.stem not in LEFT_OUT for m in mutants(path, given.per_rule)
    ]
    chosen = [mutant for mutant in every if given.match in mutant.title]
    random.Random(0).shuffle(chosen)  # a run that is cut short is then a fair sample
    tally, missed = Counter[str](), []
    with multiprocessing.get_context("spawn").Pool(given.jobs) as pool:
        for mutant, status in zip(chosen, pool.imap(verdict, chosen), strict=True):
            tally[status] += 1
            missed += [mutant.title] * (status == "missed")
            print(f"{status:14}{mutant.kind:10}{mutant.title}", flush=True)
    caught = tally["failed"] + tally["untested"]
    share = caught / max(caught + len(missed), 1)
    print(f"{dict(tally)}\n`verify` fails {caught} of {caught + len(missed)}: {share:.1%}")
    if not given.match:
        found = dict(per_rule=given.per_rule, counts=dict(tally), share=share, missed=missed)
        given.json.write_text(json.dumps(found, indent=1) + "\n")
    return int(share < TARGET)


if __name__ == "__main__":
    sys.exit(main())
