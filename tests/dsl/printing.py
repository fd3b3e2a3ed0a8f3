"""A whole syntax tree as text, independently of the formatter, to test the parser with."""

from collections.abc import Iterable, Iterator

from rewrite.dsl import syntax
from rewrite.dsl.printer import _ATOM, _OR, print_doc, print_expression, print_string

_INDENT = "    "


def print_file(file: syntax.File) -> str:
    return "\n".join("".join(f"{line}\n" for line in _item(item)) for item in file.items)


def print_type(node: syntax.Type) -> str:
    shape = print_expression(node.shape) if node.shape else ""
    device = f" on {print_expression(node.device, _ATOM)}" if node.device else ""
    text = f"{'frozen ' * node.frozen}{node.name.text}{shape}{device}"
    return f"[{text}]" if node.many else text


def _item(item: syntax.Import | syntax.Pattern | syntax.Rule) -> Iterator[str]:
    if isinstance(item, syntax.Import):
        yield f"from {_names(item.module, '.')} import {_names(item.names)}"
    elif isinstance(item, syntax.Setting):
        param = syntax.Param(item.span, False, item.name, item.type, item.default)
        yield f"param {_params([param])}"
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
    if not step.names:
        return print_expression(step.value)
    typed = f": {print_type(step.type)}" if step.type else ""
    return f"{'maybe ' * step.maybe}{_names(step.names)}{typed} = {print_expression(step.value)}"


def _block(keyword: str, block: syntax.Block) -> Iterator[str]:
    if block.result is None:
        yield from (f"{keyword}:", *_indented(map(_step, block.steps)))
        return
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
