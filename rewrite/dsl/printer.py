"""Syntax tree to text, which parses back to an equal tree."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from rewrite.dsl import syntax

_CONDITIONAL, _OR, _AND, _NOT, _COMPARE, _SUM, _PRODUCT, _SIGN, _POWER, _ATOM = range(10)
_BINDS = {
    "or": _OR,
    "and": _AND,
    "+": _SUM,
    "-": _SUM,
    **dict.fromkeys(("*", "/", "//", "%", "@"), _PRODUCT),
    "**": _POWER,
}
_INDENT = "    "


def print_file(file: syntax.File) -> str:
    return "\n".join("".join(f"{line}\n" for line in _item(item)) for item in file.items)


def print_expression(node: syntax.Expression, context: int = _CONDITIONAL) -> str:
    """The text of `node`, in parentheses if it binds more loosely than `context`."""
    text, binds = _expression(node)
    return f"({text})" if binds < context else text


def print_type(node: syntax.Type) -> str:
    shape = print_expression(node.shape) if node.shape else ""
    device = f" on {print_expression(node.device, _ATOM)}" if node.device else ""
    return f"{'frozen ' * node.frozen}{node.name.text}{shape}{device}"


def print_doc(doc: str) -> list[str]:
    later = [line for line in doc.split("\n")[1:] if line]
    # Later lines lose the indentation that they share, unless the first line is among them.
    hanging = bool(later) and all(line[0].isspace() for line in later)
    apart = bool(later) or doc.endswith('"')
    return ('"""' + "\n" * hanging + doc + "\n" * apart + '"""').split("\n")


def print_string(text: str) -> str:
    return f"'{text}'" if '"' in text else f'"{text}"'


def _expression(node: syntax.Expression) -> tuple[str, int]:
    show = print_expression
    match node:
        case syntax.Name() | syntax.Number():
            return node.text, _ATOM
        case syntax.String():
            return print_string(node.value), _ATOM
        case syntax.Dots():
            return "...", _ATOM
        case syntax.Star():
            return f"*{show(node.operand, _ATOM)}", _ATOM
        case syntax.List():
            return f"[{', '.join(map(show, node.items))}]", _ATOM
        case syntax.Unary(operator="not"):
            return f"not {show(node.operand, _NOT)}", _NOT
        case syntax.Unary():
            return f"-{show(node.operand, _POWER)}", _SIGN
        case syntax.Binary():
            binds = _BINDS.get(node.operator, _COMPARE)
            left = binds + (binds in (_COMPARE, _POWER))
            right = _SIGN if binds == _POWER else binds + 1
            return f"{show(node.left, left)} {node.operator} {show(node.right, right)}", binds
        case syntax.Conditional():
            text = f"{show(node.then, _OR)} if {show(node.test, _OR)} else {show(node.otherwise)}"
            return text, _CONDITIONAL
        case syntax.Attribute():
            # `1.real` would read as the number `1.` and a name.
            context = _ATOM + isinstance(node.owner, syntax.Number)
            return f"{show(node.owner, context)}.{node.name.text}", _ATOM
        case syntax.Index():
            return f"{show(node.owner, _ATOM)}[{show(node.index)}]", _ATOM
        case syntax.Call():
            keywords = [f"{k.name.text}={show(k.value)}" for k in node.keywords]
            args = ", ".join([*map(show, node.args), *keywords])
            return f"{show(node.callee, _ATOM)}({args})", _ATOM
    raise TypeError(f"not an expression: {node!r}")


def _item(item: syntax.Import | syntax.Pattern | syntax.Rule) -> Iterator[str]:
    if isinstance(item, syntax.Import):
        yield f"from {_names(item.module, '.')} import {_names(item.names)}"
    elif isinstance(item, syntax.Pattern):
        result = f" -> {print_type(item.result)}" if item.result else ""
        yield f"pattern {item.name.text}({_params(item.params)}){result}:"
        yield from _indented(_preamble(item))
        for case in item.cases:
            yield from _indented(_case(case))
    else:
        yield from (f"@{print_expression(d, _ATOM)}" for d in item.decorators)
        yield f"rule {item.name.text}({_params(item.params)}):"
        yield from _indented(_preamble(item))
        yield from _indented(_block("match", item.match))
        for require in item.requires:
            message = "" if require.message is None else f" else {print_string(require.message)}"
            yield f"{_INDENT}require {print_expression(require.test, _OR)}{message}"
        yield from _indented(_block("replace", item.replace))


def _indented(lines: Iterable[str]) -> Iterator[str]:
    return (_INDENT + line if line else "" for line in lines)


def _names(names: Iterable[syntax.Name], separator: str = ", ") -> str:
    return separator.join(name.text for name in names)


def _params(params: Iterable[syntax.Param]) -> str:
    return ", ".join(
        "out " * p.out
        + p.name.text
        + (f": {print_type(p.type)}" if p.type else "")
        + (f" = {print_expression(p.default)}" if p.default else "")
        for p in params
    )


def _preamble(item: syntax.Pattern | syntax.Rule) -> Iterator[str]:
    if item.doc is not None:
        yield from print_doc(item.doc)
    yield from (f"given {_params(given.params)}" for given in item.givens)


def _step(step: syntax.Step) -> str:
    typed = f": {print_type(step.type)}" if step.type else ""
    return f"{'maybe ' * step.maybe}{_names(step.names)}{typed} = {print_expression(step.value)}"


def _block(keyword: str, block: syntax.Block) -> Iterator[str]:
    result = f"return {', '.join(map(print_expression, block.result.values))}"
    if block.steps:
        yield f"{keyword}:"
        yield from _indented([*map(_step, block.steps), result])
    else:
        yield f"{keyword}: {result}"


def _case(case: syntax.Case) -> Iterator[str]:
    outcome = print_expression(case.result, _OR)
    if case.test:
        outcome += f" if {print_expression(case.test, _OR)}"
    if case.bindings:
        pairs = (f"{b.name.text} = {print_expression(b.value)}" for b in case.bindings)
        outcome += f" with {', '.join(pairs)}"
    if case.steps:
        yield "case:"
        yield from _indented([*map(_step, case.steps), f"return {outcome}"])
    else:
        yield f"case {outcome}"
