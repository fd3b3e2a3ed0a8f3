"""An expression to text, which parses back to an equal tree."""

from __future__ import annotations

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


def print_expression(node: syntax.Expression, context: int = _CONDITIONAL) -> str:
    """The text of `node`, in parentheses if it binds more loosely than `context`."""
    text, binds = _expression(node)
    return f"({text})" if binds < context else text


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
            return f"{show(node.owner, _ATOM)}[{', '.join(map(show, node.indices))}]", _ATOM
        case syntax.Slice():
            bounds = [node.start, node.stop, *[node.step] * bool(node.step)]
            return ":".join(show(bound) if bound else "" for bound in bounds), _ATOM
        case syntax.Loop():
            names = ", ".join(name.text for name in node.names)
            test = f" if {show(node.test, _OR)}" if node.test else ""
            return f"[{show(node.body)} for {names} in {show(node.source, _OR)}{test}]", _ATOM
        case syntax.Call():
            keywords = [f"{k.name.text}={show(k.value)}" for k in node.keywords]
            args = ", ".join([*map(show, node.args), *keywords])
            return f"{show(node.callee, _ATOM)}({args})", _ATOM
    raise TypeError(f"not an expression: {node!r}")
