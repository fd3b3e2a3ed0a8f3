"""Run a rule's match forwards, along one path through its cases, to get a program.

Inputs and arguments are guessed when they are first needed. Where a type, a condition or an
operator refuses the guesses, a few are changed and the run starts again. Nothing here has to be
right: the real matcher says afterwards whether the program matches, and by which cases.
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Hashable
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from rewrite.compat.operators import OpOverload, short_name
from rewrite.compiler import binding, terms
from rewrite.compiler.builtins.types import schema_type
from rewrite.compiler.elaboration.expressions import holds_tensors
from rewrite.compiler.terms import Kind, Rule, TensorType, Term, Var
from rewrite.engine.graph import statements
from rewrite.engine.graph.builder import Builder
from rewrite.engine.graph.evaluate import Unbound
from rewrite.ops import schemas, traits
from rewrite.ops.schemas import Parameter
from rewrite.tools.generate import cases, guesses, safe_call
from rewrite.tools.generate.cases import Alternative
from rewrite.tools.generate.choices import Choices, Stuck
from rewrite.tools.generate.frames import Bindings, CaseFrame, asks_about_graph, concrete, is_input
from rewrite.tools.generate.paths import Path
from rewrite.tools.generate.programs import Example, Input, has_size_from_data, inputs_of
from rewrite.values import Built, Declined, Value, leaves, values_in

_MAX_DEPTH = 150
_MAX_STEPS = 5_000
_MAX_WINDOW = 1024  # of a convolution, some of whose kernels take time in its square
_FRAGMENT = "matches"  # the place of a call whose operands are to be like its result
_SIZE = re.compile(r"(?<=[(\[x])\d{1,4}|\d{1,4}(?=[)\]])")  # as in (3), [2, 4] or (2x3 and 4x5)
_WITH_ADDEND = ("addmm", "baddbmm")
_MOSTLY, _SELDOM = (True, True, False), (False, False, True)


class Expected(NamedTuple):
    """What the place where a value goes says about it."""

    shapes: tuple[tuple[Term, CaseFrame], ...] = ()
    dtypes: tuple[tuple[Term | str, CaseFrame], ...] = ()
    like: torch.Tensor | None = None
    place: str = ""  # such as "addmm.self"
    parameter: Parameter | None = None
    kind: str | None = None
    optional: bool = False
    name: str = "t"

    def typed(self, declared: TensorType | str | None, frame: CaseFrame) -> Expected:
        if not isinstance(declared, TensorType):
            return self._replace(kind=declared) if declared else self
        if declared.many:
            return self
        shapes, dtypes = (declared.shape, frame), (declared.dtype, frame)
        return self._replace(shapes=(*self.shapes, shapes), dtypes=(*self.dtypes, dtypes))


class Generator:
    """One attempt."""

    def __init__(
        self,
        rule: Rule,
        aim: Alternative | None,
        choices: Choices,
        builder: Builder,
        keys: dict[Hashable, int],
    ) -> None:
        self.rule, self.choices, self.builder = rule, choices, builder
        self.inputs: dict[Hashable, Input] = {}
        self.path = Path(rule, aim, choices, keys)
        # How far the run has come: a count of steps for each term that is being made.
        self.position, self.steps = [0], 0
        self.bindings = Bindings(builder, self.position, choices.recipe.seed)
        self.guesses = guesses.Guesses(choices, cases.strings(rule))

    @torch.no_grad()
    def program(self) -> Example:
        try:
            return replace(self._program(), origin=(self.choices, self.path.keys))
        except (Declined, Unbound) as error:
            reason = str(error) or "a size or a number is used before anything binds it"
            stuck = Stuck(reason, sizes=list(dict.fromkeys(map(int, _SIZE.findall(reason)))))
        except Stuck as error:
            stuck = error
        stuck.position = tuple(self.position)
        raise stuck

    def _program(self) -> Example:
        top = CaseFrame()
        rule, writes = self.rule, self.rule.old_writes
        self.builder.shares = not (writes.calls or len(rule.outputs) > 1 or rule.waivers)
        given = self.choices.recipe.given
        own = {var: _own(var.name, given[var.name]) for var in rule.variables if var.name in given}
        for var, value in own.items():
            self.bindings.give(var, value, top)
        steps = [self.make(step, top, Expected()) for step in writes.order if writes.calls]
        returned = [term for term in rule.replaced if term not in writes.finals.values()]
        outputs = leaves([self.builder.listed(self.make(t, top, Expected())) for t in returned])
        if self.path.aim or not all(isinstance(v, Value) and type(v) is not Input for v in outputs):
            raise Stuck("the path misses its aim, or has no operator")
        for var in self.rule.variables:
            if var.declared.default:
                top.values.setdefault(var, var.declared.default.value)
        self.position[-1] += 1
        self.bindings.settle()
        for condition in terms.conditions(rule):
            self.bindings.require(condition, top)
        computed = self._fragments()
        for var in rule.variables:
            self._hold_to_range(var, top.values.get(var))
        if cases.stacks(rule):  # which it does only with constants
            lists = [top.values.get(var) for var in rule.variables if holds_tensors(var)]
            for leaf in inputs_of(values_in(lists)):
                leaf.frozen = True
        calls = tuple(top.values[call] for call in writes.calls)
        for var in writes.finals.keys() ^ rule.new_writes.finals.keys():
            for leaf in inputs_of(values_in(top.values.get(var))):
                leaf.private = True
        program = Example(tuple(outputs), self.choices.recipe, calls, tuple(values_in(steps)))
        program = program.with_calls_for(computed)
        if not set(values_in(list(own.values()))).issubset(program.inputs):
            raise Stuck("the path leaves out a tensor of the example")
        is_read = cases.asks_for_users(rule) and self.choices.variant("readers", _MOSTLY)
        return program.with_readers() if is_read else program

    def _fragments(self) -> dict[Built, Built]:
        """For each input that must match a fragment, that fragment in the input's shape."""
        computed: dict[Built, Built] = {}
        for test, frame in self.bindings.fragments:
            assert isinstance(frame, CaseFrame)
            leaf = self.bindings.evaluate(test.args[0], frame)
            if isinstance(leaf, Input) and leaf.data is None and leaf not in computed:
                like = leaf.meta["val"]
                value = self.make(test.args[1], frame, Expected(like=like, place=_FRAGMENT))
                self.bindings.agree(leaf, value, test)
                if self.builder.tensor(value, "`matches`").dtype != like.dtype:
                    raise Stuck(f"the fragment at {test.span} does not give {like.dtype}")
                computed[leaf] = value
        return computed

    def _hold_to_range(self, var: Var, value: Any) -> None:
        recipe = self.choices.recipe
        low, high = recipe.ranges.get(var.name, (-math.inf, math.inf))
        self.position[-1] += var.name in recipe.ranges
        for number in () if var.name in recipe.given else leaves(value):
            if type(number) in (int, float) and (number < low or number > high):
                inside = self.choices.random.uniform(low, high)
                wanted = inside if math.isfinite(inside) else min(max(number, low), high)
                is_whole = var.declared.type not in ("Scalar", "Scalars")
                wanted = round(wanted) if is_whole else wanted
                raise Stuck(f"`{var.name}` is outside its range", number, wanted)

    def make(self, term: Term, frame: CaseFrame, want: Expected) -> Any:
        if isinstance(term, terms.Const):
            return term.value
        if term in frame.values:
            return frame.values[term]
        self.steps += 1
        if len(self.position) > _MAX_DEPTH or self.steps > _MAX_STEPS:
            raise Stuck("the match is too large to generate")
        self.position[-1] += 1
        self.position.append(0)
        value = getattr(self, f"_{type(term).__name__.lower()}")(term, frame, want)
        frame.values[term] = value
        if (tensor := self.builder.facts.fakes.tensor(value)) is not None:
            self.guesses.shapes.append(list(tensor.shape))
        self.position.pop()
        self.position[-1] += 1
        return value

    # Variables

    def _var(self, var: Var, frame: CaseFrame, want: Expected) -> Any:
        default = var.declared.default
        want = want.typed(var.declared.type, frame)
        if var.declared.type is not None or frame.use is None:
            want = want._replace(optional=want.optional and bool(default and default.value is None))
        want = want._replace(name=var.name)
        argument = frame.argument(var)
        if argument is not None and frame.caller:
            frame.borrowed.add(var)
            value = self.make(argument, frame.caller, want)
        elif holds_tensors(var):
            value = self._tensors(var, frame, want)
        else:
            value = self._local(var, frame, want)
            is_frozen = getattr(var.declared.type, "frozen", False) and isinstance(value, Input)
            if is_frozen and any(asks_about_graph(c.test) for c in self.rule.requires):
                value.triangular = self.choices.variant((frame.key, var, "even"), _MOSTLY)
        self.bindings.give(var, value, frame)
        return value

    def _tensors(self, var: Var, frame: CaseFrame, want: Expected) -> list[Any]:
        """The items of a typed list. Each binds the names in the type for the next."""
        assert isinstance(var.declared.type, TensorType)
        declared, items = replace(var.declared.type, many=False), []
        want = Expected(like=want.like, name=var.name, optional=bool(var.declared.default))
        # A list that is only part of another is often empty.
        counts = (1, 0, 2, 0) if var in cases.spread(self.rule) else (2, 1, 3)
        for at in range(self.choices.variant((frame.key, var, "count"), counts)):
            items.append(item := self._draw((frame.key, var, at), want.typed(declared, frame)))
            if item is not None:
                self.bindings.check_type(declared, item, frame)
                want = want._replace(like=item.meta["val"])
        return items

    def _local(self, var: Var, frame: CaseFrame, want: Expected) -> Any:
        """A variable of a case. `with` may compute from it what the caller's argument matches."""
        for param, formula in frame.case.bindings if frame.case else ():
            argument = frame.argument(param)
            if argument is None or frame.caller is None:
                continue
            if param in frame.values:
                if operand := _operand(frame.values[param], formula, var):
                    return operand
                continue
            if formula is var:
                return self.make(param, frame, want)
            is_tensor = var.kind in (Kind.TENSOR, Kind.ANY) and not want.kind
            if is_tensor and not param.out and var in binding.read_by(formula):
                model = self.make(param, frame, Expected())
                operand = _operand(model, formula, var)
                return operand or self._stand_in(var, model, formula, frame, want)
        return self._draw((frame.key, var), want)

    def _stand_in(
        self, var: Var, model: Any, formula: Term, frame: CaseFrame, want: Expected
    ) -> Any:
        """A value for `var` such that `formula` might come out like `model`."""
        key = frame.key, var
        is_joint = isinstance(formula, terms.Call) and all(type(t) is Var for t in formula.args)
        # No call of several variables can be inverted. So every other time, wait for that call.
        is_waiting = is_joint and len(formula.parts) > 1 and self.choices.recipe.seed % 2
        if is_waiting and not isinstance(model, Input):
            raise Stuck(f"the caller does not compute what is written at {formula.span}")
        way = self.choices.variant((key, "way"), ("inverse", "itself", "alike"))
        if way == "itself" or not isinstance(model, Value):
            return model
        like = model
        if way == "inverse":
            trial = replace(frame, values={**frame.values, var: model})
            like = self.bindings.peek(formula, trial)
            if not isinstance(like, Value):
                return model
        tensor = like.meta["val"]
        frozen = all(leaf.frozen for leaf in inputs_of([model]))
        dtype = self._settled_dtype(want) or tensor.dtype
        return Input.of(want.name, list(tensor.shape), dtype, frozen=frozen)

    def _anything(self, term: Term, frame: CaseFrame, want: Expected) -> Any:
        return self._draw((frame.key, term), want, usually_absent=True)

    def _draw(self, key: tuple[Any, ...], want: Expected, usually_absent: bool = False) -> Any:
        kind = want.kind
        if want.parameter and not (kind or want.shapes):
            kind = schema_type(want.parameter.type).declared
        if want.optional:
            absent = (usually_absent or kind == "DType", False, True)
            if kind in ("Layout", "MemoryFormat") or self.choices.variant((key, "absent"), absent):
                return None
        if kind == "List[Tensor]":
            want = want._replace(parameter=None, optional=False)
            first = self._draw((key, 0), want)
            return [first, self._draw((key, 1), want._replace(like=first.meta["val"]))]
        if kind:
            is_own = key[0] == 0 and isinstance(key[1], Var)  # a variable of the rule itself
            return self.guesses.value(key, kind, want.parameter, want.like, is_own, want.place)
        templates = [self.bindings.template(*pair) for pair in want.shapes]
        like = None if want.like is None else want.like.shape
        shape = self.guesses.shape(key, templates, like, want.place)
        is_filter = want.place.startswith("conv") and want.place.endswith(".weight")
        is_slow = is_filter and math.prod(shape[2:]) > _MAX_WINDOW
        if is_slow or math.prod(shape) > safe_call.MAX_ELEMENTS:
            raise Stuck(f"an input of shape {shape} is too large to test")
        leaf = Input.of(want.name, shape, self._dtype(key, want))
        leaf.positive = want.place.endswith(("_var", ".zero_points"))
        # PyTorch's kernels disagree on whether padding is multiplied by the weight.
        leaf.finite = is_filter
        if any(map(asks_about_graph, cases.computed(self.rule))) and self.guesses.shapes:
            leaf.frozen = leaf.triangular = self.choices.variant((key, "frozen"), _SELDOM)
        # Two uses that make the same choices read the same inputs too, unless they are stacked.
        return leaf if cases.stacks(self.rule) else self.inputs.setdefault(key, leaf)

    def _settled_dtype(self, want: Expected) -> torch.dtype | None:
        known = (self.bindings.peek(t, frame) for t, frame in want.dtypes if isinstance(t, Term))
        return next((dtype for dtype in known if isinstance(dtype, torch.dtype)), None)

    def _dtype(self, key: Hashable, want: Expected) -> torch.dtype:
        if known := self._settled_dtype(want):
            return known
        families = [name for name, _ in want.dtypes if isinstance(name, str) and name != "Tensor"]
        like = None if want.like is None else want.like.dtype
        return self.guesses.dtype((key, "dtype"), [*families, "Tensor"][0], want.place, like)

    def _apply(self, term: terms.Apply | terms.Loop, frame: CaseFrame, want: Expected) -> Any:
        for var in binding.read_by(term):
            self.make(var, frame, Expected(like=want.like))
        return concrete(self.bindings.evaluate(term, frame))

    _loop = _apply

    def _seq(self, term: terms.Seq, frame: CaseFrame, want: Expected) -> list[Any]:
        parameter, items = want.parameter, []
        if parameter and parameter.type.startswith("List["):
            parameter = replace(parameter, type=parameter.type[5:-1], optional=False)
        inner = Expected(like=want.like, place=want.place, parameter=parameter)
        # An input follows the computed item beside it, even if it comes first.
        if [is_input(part, frame) for part in term.args] == [True, False]:
            is_star = isinstance(term.args[1], terms.Star)
            second = None if is_star else self.make(term.args[1], frame, inner)
            inner = inner._replace(like=self.builder.facts.fakes.tensor(second))
        for part in term.args:
            if isinstance(part, terms.Star):
                more = self.make(part.args[0], frame, inner._replace(parameter=want.parameter))
                items += self.builder.listed(more)
            else:
                items.append(self.make(part, frame, inner))
            if items and isinstance(items[-1], Value):
                inner = inner._replace(like=items[-1].meta["val"])
        return items

    # Calls

    def _call(self, term: terms.Call, frame: CaseFrame, want: Expected) -> Any:
        op, form = next(iter(term.forms.items()))
        is_statement = term in self.rule.old_writes.calls
        like = want.like if traits.is_pointwise(op) or want.place == _FRAGMENT else None
        # What is added to comes last, so that it can have the shape of what is added.
        first = last = None
        has_addend = short_name(op) in _WITH_ADDEND
        is_late = has_addend or f"{short_name(op)}.self" in guesses.AS_THE_RESULT
        parameters = sorted(schemas.parameters(op), key=lambda p: _turn(p, form[p.name], frame))
        for p in sorted(parameters, key=lambda p: is_late and p.name == "self"):
            place = f"{short_name(op)}.{p.name}"
            inner = Expected(like=like, place=place, parameter=p, optional=p.optional)
            if place in guesses.AS_THE_RESULT:
                added = want.like if last is None else last
                inner = inner._replace(shapes=want.shapes, dtypes=want.dtypes, like=added)
            made = leaves([self.builder.listed(self.make(form[p.name], frame, inner))])
            tensor = self.builder.facts.fakes.tensor(made[0] if made else None)
            last = last if tensor is None else tensor
            if first is None and tensor is not None:
                first = like = tensor
            elif has_addend and tensor is not None and first is not None:
                like = first.new_empty((*first.shape[:-1], *tensor.shape[-1:]))
        forms = [
            (op, {name: self.make(arg, frame, Expected()) for name, arg in form.items()})
            for op, form in term.forms.items()
        ]
        normal = schemas.normalise(*forms[0], None if first is None else first.dim())
        for name, value in normal.items():
            if isinstance(value, schemas.Axis):
                frame.count_from_the_end(form[name], value)
        if is_statement:
            forms = [(_in_place(op), args) for op, args in forms]
        if frame.use and frame.caller:
            self.choices.recall(self.path.key_of(frame.use, frame.caller))
        try:
            return self.builder.overloaded(forms)
        except Declined:
            # In a graph, a number may be a constant tensor.
            args, slots = forms[0][1], schemas.parameters(op)
            operands = (p.name for p in slots if p.type == "Tensor")
            numbers = [name for name in operands if isinstance(args[name], int | float)]
            if not numbers or first is None:
                raise
            wrap = functools.partial(self.builder.call, torch.ops.aten.scalar_tensor.default)
            args.update({name: wrap(args[name], dtype=first.dtype) for name in numbers})
            return self.builder.overloaded(forms[:1])

    def _item(self, term: terms.Item, frame: CaseFrame, want: Expected) -> Any:
        results = self.make(term.args[0], frame, want if want.place == _FRAGMENT else Expected())
        index = self.make(term.args[1], frame, Expected(kind="Int"))
        if not isinstance(results.meta["val"], list | tuple) or not isinstance(index, int):
            raise Stuck(f"the call at {term.span} does not have several results")
        if term.count not in (None, count := len(results.meta["val"])):
            raise Stuck(f"{term.count} names cannot take {count} results", count, term.count)
        return self.builder.item(results, index)

    def _reshape(self, term: terms.Reshape, frame: CaseFrame, want: Expected) -> Any:
        inner = self.make(term.args[0], frame, Expected(dtypes=want.dtypes, name=want.name))
        old = list(self.builder.tensor(inner, "`reshape`").shape)
        templates = [
            self.bindings.template(*pair) for pair in ((term.args[1], frame), *want.shapes)
        ]
        shape = self.guesses.reshaped((frame.key, term), old, templates)
        self.bindings.give(term.args[1], shape, frame)
        if templates[0][:1] == [guesses.Open.ANY] and has_size_from_data(inner):
            return self.builder.call(torch.ops.aten.reshape.default, inner, [-1, *shape[1:]])
        result = self.builder.reshape(inner, shape)
        if isinstance(result, Input) and term in self.rule.outputs:  # it would be no call at all
            return self.builder.call(torch.ops.aten.reshape.default, inner, shape)
        return result

    def _expand(self, term: terms.Expand, frame: CaseFrame, want: Expected) -> Any:
        inner = self.make(term.args[0], frame, Expected(dtypes=want.dtypes, name=want.name))
        old = list(self.builder.tensor(inner, "`expand`").shape)
        template = self.bindings.template(term.args[1], frame)
        shape = self.guesses.expanded((frame.key, term), old, template)
        self.bindings.give(term.args[1], shape, frame)
        return self.builder.expand(inner, shape)

    def _cast(self, term: terms.Cast, frame: CaseFrame, want: Expected) -> Any:
        inner = self.make(term.args[0], frame, want._replace(dtypes=(), optional=False))
        like = self.builder.tensor(inner, "`to`")
        dtype = self.make(term.args[1], frame, Expected(kind="DType", like=like))
        return self.builder.cast(inner, dtype)

    def _typed(self, term: terms.Typed, frame: CaseFrame, want: Expected) -> Any:
        value = self.make(term.args[0], frame, want.typed(term.type, frame))
        self.bindings.check_type(term.type, value, frame)
        return value

    # Alternatives

    def _either(self, term: terms.Either, frame: CaseFrame, want: Expected) -> Any:
        return self.make(self.path.side(term, frame), frame, want)

    def _use(self, use: terms.Use, caller: CaseFrame, want: Expected) -> Any:
        pattern, bindings = use.pattern, self.bindings
        case, frame = self.path.enter(use, caller, bindings)
        value = self.make(case.body, frame, want.typed(pattern.result, frame))
        self.choices.recall(self.path.key_of(use, caller))
        if pattern.result:
            bindings.check_type(pattern.result, value, frame)
        for var in case.defaulted:
            assert var.declared.default
            frame.values.setdefault(var, var.declared.default.value)
        self.position[-1] += 1
        if condition := case.condition:
            bindings.when_ready(lambda: bindings.require(condition, frame))
        for var, formula in case.bindings:
            self.position[-1] += 1
            bindings.give(var, bindings.evaluate(formula, frame), frame)
        for param, argument in zip(pattern.params, use.args, strict=True):
            self.position[-1] += 1
            if param in frame.values and param not in frame.borrowed:
                bindings.give(argument, frame.values[param], caller)
        bindings.settle()
        return value


def _own(name: str, value: Any) -> Any:
    """What a variable is bound to, for a value of the author's."""
    if isinstance(value, list | tuple):
        return [_own(name, item) for item in value]
    if not isinstance(value, torch.Tensor):
        return value
    return replace(Input.of(name, list(value.shape), value.dtype), data=value.detach().cpu())


def _operand(call: Any, formula: Term, var: Var) -> Any:
    """If `call` has the operator of `formula`, its argument in the place of `var`."""
    forms = formula.forms if isinstance(formula, terms.Call) and isinstance(call, Value) else {}
    for name, term in forms.get(call.target, {}).items() if forms else ():
        if term is var:
            return schemas.by_name(call.target, call.args, call.kwargs)[name]
    return None


def _in_place(op: OpOverload) -> OpOverload:
    """The operator that a statement names, which a match has in its normal form."""
    packet = None if statements.writes(op) else schemas.find(op.namespace, f"{short_name(op)}_")
    twins = schemas.overloads(packet) if packet else []
    return next((other for other in twins if schemas.normal_operator(other) is op), op)


def _turn(parameter: Parameter, term: Term, frame: CaseFrame) -> int:
    """Arguments whose shape is settled come first, so that the open ones can follow them."""
    if "Tensor" not in parameter.type:
        return 4
    named = False
    while isinstance(term, Var) and term not in frame.values:
        declared, argument = term.declared.type, frame.argument(term)
        if isinstance(declared, str):
            return 3
        if declared and any(isinstance(t, Var) for t in terms.walk(declared.shape)):
            named = True
        if argument is None or frame.caller is None:
            is_main = named and parameter.name in ("self", "input")
            return 0 if is_main else 1 if named else 2
        term, frame = argument, frame.caller
    return 2 if isinstance(term, terms.Anything) else 0
