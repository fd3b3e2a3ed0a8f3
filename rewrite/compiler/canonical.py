"""One text for all the spellings of a rule, in which each subterm is printed once and named.

Variables are numbered by first use, so only the order of commutative operands is left to settle.
Each term gets a colour from its parts and from its uses, neither of which depends on names or on
the written order, and operands are printed in the order of their colours.
"""

from __future__ import annotations

import hashlib
import weakref
import zlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache

from rewrite.compiler import terms
from rewrite.compiler.scope import commuting, label
from rewrite.compiler.terms import Pattern, Rule, TensorType, Term, Use, Var

_Line = tuple[str, Term]
_TEXTS: weakref.WeakKeyDictionary[Rule, tuple[str, str]] = weakref.WeakKeyDictionary()
_DIGESTS: weakref.WeakKeyDictionary[Pattern, str] = weakref.WeakKeyDictionary()


def texts(rule: Rule) -> tuple[str, str]:
    """The text of what a rule matches and requires, and that of the whole rule."""
    if rule not in _TEXTS:
        head, results = _head(rule), [("replace", result) for result in rule.results]
        writes = [(f"write {at}", call) for at, call in enumerate(rule.new_writes.calls)]
        _TEXTS[rule] = _print(head, _digest), _print([*head, *results, *writes], _digest)
    return _TEXTS[rule]


def _head(rule: Rule) -> list[_Line]:
    tests = [test for c in terms.conditions(rule) for test in terms.conjuncts(c.test)]
    # A waiver lets a rule match more.
    role = " ".join(["match", *sorted(rule.waivers)])
    matched = (*rule.replaced, *rule.old_writes.calls)
    outputs = [(f"{role} {at}", output) for at, output in enumerate(matched)]
    return outputs + [("require", test) for test in dict.fromkeys(tests)]


def _digest(pattern: Pattern) -> str:
    """A name that depends only on what a pattern, and those that it uses, match."""
    if pattern not in _DIGESTS:
        used = terms.patterns_used(*(t for case in pattern.cases for t in case.terms), asked=True)
        numbers = {p: f"pattern{at}" for at, p in enumerate(dict.fromkeys([pattern, *used]))}
        text = "\n".join(_print(_lines(p), numbers.__getitem__) for p in numbers)
        _DIGESTS[pattern] = f"pattern_{hashlib.sha256(text.encode()).hexdigest()[:16]}"
    return _DIGESTS[pattern]


def _lines(pattern: Pattern) -> list[_Line]:
    lines: list[_Line] = [(f"parameter {at}", param) for at, param in enumerate(pattern.params)]
    if pattern.result:
        lines += [(f"result {_type(pattern.result)}", part) for part in pattern.result.parts]
    for number, case in enumerate(pattern.cases):
        role = f"case {number} if" if case.condition else f"case {number}"
        lines += [(f"{role} {at}", term) for at, term in enumerate(case.terms)]
    return lines


def _type(declared: TensorType | str | None) -> str:
    if not isinstance(declared, TensorType):
        return declared or "any"
    family = declared.dtype if isinstance(declared.dtype, str) else "typed"
    return "frozen " * declared.frozen + family + " list" * declared.many


def _title(term: Term, name: Callable[[Pattern], str]) -> str:
    match term:
        case Var():
            default = f" = {label(term.declared.default)}" if term.declared.default else ""
            return f"given {_type(term.declared.type)}{default}"
        case terms.Typed():
            return _type(term.type)
        case terms.Call():
            return f"{term.op}<{', '.join(term.names)}>"
        case Use():
            return name(term.pattern)
    return label(term) or type(term).__name__.lower()


def _print(lines: Sequence[_Line], name: Callable[[Pattern], str]) -> str:
    order = list(terms.walk(*(term for _, term in lines)))
    title = cache(lambda term: _title(term, name))
    roles = [
        (f"{role} {at}" if role == "replace" else role, t) for at, (role, t) in enumerate(lines)
    ]
    colours = _colours(order, roles, title)

    def parts(term: Term) -> list[Term]:
        ordered, free = list(term.parts), commuting(term)
        if free and colours[ordered[free[0]]] > colours[ordered[free[1]]]:
            ordered[free[0]], ordered[free[1]] = ordered[free[1]], ordered[free[0]]
        return ordered

    # Conditions may come in any order; every other line keeps its place.
    tests = iter(sorted((t for role, t in lines if role == "require"), key=colours.__getitem__))
    lines = [(role, next(tests) if role == "require" else term) for role, term in lines]
    names: dict[Term, str] = {}
    text: list[str] = []
    for term in terms.post_order((term for _, term in lines), parts):
        if isinstance(term, terms.Const):
            names[term] = title(term)
        else:
            names[term] = f"v{len(text)}"
            args = ", ".join(names[part] for part in parts(term))
            text.append(f"{names[term]} = {title(term)}({args})")
    return "\n".join([*text, *(f"{role}: {names[term]}" for role, term in lines)])


def _colours(
    order: Sequence[Term], lines: Sequence[_Line], title: Callable[[Term], str]
) -> dict[Term, int]:
    """Colours that tell the operands of each commutative term apart."""
    colours = {term: zlib.crc32(title(term).encode()) for term in order}
    for role, term in sorted(lines, key=lambda line: line[0]):
        colours[term] = hash((colours[term], zlib.crc32(role.encode())))
    pairs = [[term.parts[at] for at in commuting(term)] for term in reversed(order)]
    pairs = [pair for pair in pairs if pair and pair[0] is not pair[1]]
    tests = [term for role, term in lines if role == "require"]
    pairs += [[a, b] for at, a in enumerate(tests) for b in tests[:at]]
    if pairs:
        _refine(order, colours)
    for a, b in pairs:
        if colours[a] == colours[b]:  # a symmetry of the rule: either choice prints the same
            colours[a] = hash((colours[a], 1))
            _refine(order, colours)
    return colours


def _refine(order: Sequence[Term], colours: dict[Term, int]) -> None:
    """Spread colours up and down until that tells no more terms apart."""
    before = 0
    while (count := len(set(colours.values()))) > before:
        before = count
        uses: dict[Term, list[tuple[int, int]]] = defaultdict(list)
        for term in order:
            free = commuting(term)
            parts = sorted(
                (-1 if at in free else at, colours[p]) for at, p in enumerate(term.parts)
            )
            colours[term] = hash((colours[term], *parts))
        for term in reversed(order):
            colours[term] = hash((colours[term], *sorted(uses[term])))
            free = commuting(term)
            for at, part in enumerate(term.parts):
                uses[part].append((colours[term], -1 if at in free else at))
