"""Checked rules. Terms form a DAG and compare by identity: a named step is one object."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar, dataclass_transform

from rewrite.compat.operators import OpOverload
from rewrite.diagnostics import Span

_T = TypeVar("_T")


class Kind(enum.Enum):
    """What sort of value a term stands for, as far as the text tells."""

    TENSOR = "a tensor"
    NUMBER = "a number"
    FLAG = "a flag"
    STRING = "a string"
    LIST = "a list"
    DTYPE = "a dtype"
    DEVICE = "a device"
    FUNCTION = "an operator"
    NONE = "None"
    ANY = "a value"


NUMERICS = ("exact", "signed_zero", "rounding")
ASSUMPTIONS = ("finite", "no_grad")
WAIVERS = ("asserts", "collectives", "dtype", "random", "shared")


@dataclass_transform(eq_default=False, frozen_default=True, field_specifiers=(field,))
class _Record:
    """Each subclass is a frozen dataclass that compares by identity."""

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, eq=False, repr=False)(cls)


class Term(_Record):
    """One expression of a checked rule. A term that is written twice is one object."""

    span: Span
    kind: Kind

    @property
    def parts(self) -> tuple[Term, ...]:
        return ()

    def __repr__(self) -> str:  # the default would print a shared subterm once per use
        return f"<{type(self).__name__} at {self.span}>"


class TensorType(_Record):
    """`frozen T[*B, D] on device`. `dtype` is a term, or one of `DTYPE_FAMILIES`."""

    span: Span
    frozen: bool
    dtype: Term | str
    shape: Term
    device: Term | None
    many: bool = False
    """A list of such tensors."""

    @property
    def parts(self) -> tuple[Term, ...]:
        return tuple(t for t in (self.dtype, self.shape, self.device) if isinstance(t, Term))


@dataclass(eq=False)
class Declaration:
    """Filled in after every name is known, because types refer to other variables."""

    type: TensorType | str | None = None
    default: Const | None = None


class Var(Term):
    """A declared variable or, if `implicit`, a dtype, size or device named inside a type."""

    name: str
    out: bool = False
    implicit: bool = False
    declared: Declaration = field(default_factory=Declaration)
    is_item: bool = False
    """Whether it is the variable of a comprehension."""

    @property
    def parts(self) -> tuple[Term, ...]:
        return self.declared.type.parts if isinstance(self.declared.type, TensorType) else ()


class Const(Term):
    value: Any


class Anything(Term):
    """`_`, or each of the items of `...`."""


class Compound(Term):
    args: tuple[Term, ...]

    @property
    def parts(self) -> tuple[Term, ...]:
        return self.args


class Seq(Compound):
    """A list."""


class Star(Compound):
    """`*items`, inside a list."""


class Reshape(Compound):
    """`x.reshape(shape)`: matches any chain of reshapes, even none."""


class Expand(Compound):
    """`x.expand(shape)`: matches one expand, or none."""


class Cast(Compound):
    """`x.to(dtype)`: matches one cast, or none."""


class Item(Compound):
    """`x[i]`, where `x` is an operator with several results. Unpacking says how many."""

    count: int | None = None


class Either(Compound):
    """Alternatives, tried in order. A `maybe` step is the step or what came before it."""

    is_maybe: bool = True


class Apply(Compound):
    """A function or operator of the language itself; `function` is its key in `BUILTINS`."""

    function: str


class Typed(Compound):
    """A step with a type, as in `y: T[*B, D] = ...`."""

    type: TensorType

    @property
    def parts(self) -> tuple[Term, ...]:
        return (*self.args, *self.type.parts)


class Call(Compound):
    """A PyTorch operator. `args` are the ones that are not at their default, under `names`.

    `forms` gives every argument of each overload that the call could mean.
    """

    op: str
    names: tuple[str, ...]
    forms: Mapping[OpOverload, Mapping[str, Term]]


class Use(Compound):
    """A call of a pattern, with one argument per parameter."""

    pattern: Pattern
    like: Use | None = None
    """For one item of an `Each`, the use that is written."""


class Invoke(Compound):
    """`f(x, y)` in a match, where `f` is a variable. `args` are `f` and the list of operands."""


class Some(Compound):
    """`call[start:stop]` in a match: a run of the results of a call."""


class After(Compound):
    """What a call that writes leaves in the argument named `slot`, or gives as that result."""

    slot: str | int


class Updated(Compound):
    """A tensor after a write to a slice of it. `args` is the scatter that would compute that."""

    @property
    def before(self) -> Term:
        return self.args[0].parts[0]

    @property
    def statement(self) -> Term:
        written = self.args[0].parts[1]
        return written.statement if isinstance(written, Updated) else written.parts[0]


class Matched(Compound):
    """In a condition, the value that a step of the match has matched."""


class Matches(Compound):
    """`matches(x, fragment)`. `args` are `x`, and the fragment as the use of a pattern."""


class Loop(Compound):
    """A comprehension that is computed. `args` are its body, its test, and a list for each item."""

    items: tuple[Var, ...]

    @property
    def parts(self) -> tuple[Term, ...]:
        return (*self.items, *self.args)


class Each(Compound):
    """A comprehension that is matched. Its body is the use of a pattern with no name of its own."""

    items: tuple[Var, ...]
    use: Use
    _elements: dict[int, tuple[Use, tuple[Var, ...]]] = field(default_factory=dict)

    @property
    def parts(self) -> tuple[Term, ...]:
        return (self.use, *self.items, *self.args)

    def element(self, at: int) -> tuple[Use, tuple[Var, ...]]:
        """The body for one place in the list, with item variables of its own."""
        if at not in self._elements:
            own: dict[Term, Var] = {var: replace(var) for var in self.items}
            args = tuple(own.get(arg, arg) for arg in self.use.args)
            self._elements[at] = replace(self.use, args=args, like=self.use), tuple(own.values())
        return self._elements[at]


class Condition(_Record):
    span: Span
    test: Term
    text: str
    message: str | None = None


class Case(_Record):
    """`case body if condition with bindings`: one way in which a pattern matches."""

    span: Span
    body: Term
    condition: Condition | None
    bindings: tuple[tuple[Var, Term], ...]
    defaulted: tuple[Var, ...]  # take their default if the body leaves them unbound

    @property
    def terms(self) -> tuple[Term, ...]:
        test = (self.condition.test,) if self.condition else ()
        return (self.body, *test, *(term for pair in self.bindings for term in pair))


@dataclass(eq=False, repr=False)
class Pattern:
    """Made in two steps, so that cases can use patterns that are declared later."""

    span: Span
    name: str
    doc: str | None
    params: tuple[Var, ...]
    variables: tuple[Var, ...]
    result: TensorType | None
    cases: tuple[Case, ...] = ()
    inputs: frozenset[Var] = frozenset()  # parameters that it reads and does not always bind


class Writes(_Record):
    """The statements of a block."""

    calls: tuple[Call, ...] = ()
    finals: Mapping[Var, Term] = field(default_factory=dict)
    """What each variable that is written holds at the end."""
    order: tuple[Term, ...] = ()
    """The statements among all the steps, as they are written."""


class Origin(_Record):
    """How to check a file again. It pickles as that call, so a pickle holds text and not terms."""

    load: Callable[..., Any]
    args: tuple[Any, ...]
    is_builtin: bool = False

    def __reduce__(self) -> tuple[Any, ...]:
        return self.load, self.args


class Rule(_Record):
    """A checked rule: where `outputs` match and `requires` hold, `results` replace `replaced`.

    `outputs` are in the order in which they are searched for, and include statements. An item of
    `replaced` or `results` may be a list. Both end with the variables that both sides write.
    """

    span: Span
    name: str
    doc: str | None
    numerics: str
    stage: int
    params: tuple[Var, ...]
    variables: tuple[Var, ...]
    outputs: tuple[Term, ...]
    requires: tuple[Condition, ...]
    steps: tuple[Term, ...]  # of the replacement, in the order written
    results: tuple[Term, ...]
    returned: Span  # where the replacement's results are written
    replaced: tuple[Term, ...]
    old_writes: Writes
    new_writes: Writes
    waivers: Mapping[str, str]  # each with its reason
    assumptions: frozenset[str]  # what `verify` may take for granted
    selects: Condition | None  # which matches are this rule's, if it shares its definition
    settings: Mapping[str, Any]  # what the caller gave for the file's `param` lines
    origin: Origin

    def __repr__(self) -> str:
        return f"<rule {self.name} at {self.span}>"


def post_order(roots: Iterable[_T], parts: Callable[[_T], Iterable[_T]]) -> Iterator[_T]:
    """Each node of a DAG once, after its parts, without recursion."""
    seen: set[_T] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, finished = stack.pop()
        if finished:
            yield node
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            stack.extend((part, False) for part in reversed(list(parts(node))))


def operands(term: Term) -> tuple[Term, ...]:
    """A term's parts, but not those of the type with which a variable is declared."""
    if isinstance(term, Matches):
        return term.args[:1]
    return () if isinstance(term, Var | Matched) else term.parts


def element(output: Term) -> Term:
    """What one node matches, where a rule's result may be any number of them."""
    return output.use if isinstance(output, Each) else output


def conditions(rule: Rule) -> tuple[Condition, ...]:
    return (*rule.requires, rule.selects) if rule.selects else rule.requires


def walk(*roots: Term) -> Iterator[Term]:
    return post_order(roots, lambda term: term.parts)


def patterns_used(*roots: Term, asked: bool = False) -> list[Pattern]:
    """Every pattern that the terms can reach, in the order of first use.

    With `asked`, also those that only a condition asks about.
    """
    found: dict[Pattern, None] = {}
    queue = [roots]
    for terms in queue:
        for term in walk(*terms):
            if isinstance(term, Use) and term.pattern not in found:
                found[term.pattern] = None
                cases = term.pattern.cases
                queue.append(tuple(t for case in cases for t in case.terms[: None if asked else 1]))
    return list(found)


def walk_with_patterns(*roots: Term) -> Iterator[Term]:
    """As `walk`, and then through the cases of every pattern that matching the terms can reach."""
    return walk(*roots, *(case.body for pattern in patterns_used(*roots) for case in pattern.cases))


def calls_of(function: str, among: Iterable[Term]) -> list[Apply]:
    return [term for term in among if isinstance(term, Apply) and term.function == function]


def asks(rule: Rule, function: str) -> list[Apply]:
    """The calls of a function anywhere in a rule, or in a pattern that it uses."""
    own = *rule.outputs, *rule.results, *rule.new_writes.calls, *(c.test for c in conditions(rule))
    cases = (case for pattern in patterns_used(*own, asked=True) for case in pattern.cases)
    return calls_of(function, walk(*own, *(term for case in cases for term in case.terms)))


def conjuncts(test: Term) -> list[Term]:
    """The parts of a condition that `and` joins."""
    if isinstance(test, Apply) and test.function == "and":
        return [part for arg in test.args for part in conjuncts(arg)]
    return [test]


def same_literal(a: Any, b: Any) -> bool:
    """Equality under which `1` is `1.0` but not `True`, NaN is NaN, and `0.0` is not `-0.0`."""
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(same_literal, a, b))
    if isinstance(a, bool) != isinstance(b, bool):
        return False
    if isinstance(a, int | float) and isinstance(b, int | float) and float in (type(a), type(b)):
        if a == b == 0:
            return math.copysign(1, a) == math.copysign(1, b)
        return a == b or (a != a and b != b)
    return bool(a == b)
