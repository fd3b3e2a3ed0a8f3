"""`rewrite draft`."""

from __future__ import annotations

import ast
import contextlib
import re
import sys
from typing import Annotated, Any

import typer

from rewrite.commands.common import output
from rewrite.commands.common.options import Imports
from rewrite.commands.common.progress import progress
from rewrite.commands.common.rule_files import fail, import_all
from rewrite.diagnostics import did_you_mean

_BEFORE = "What to match: a function or a module, as package.module:name."
_AFTER = "What to put in its place, named in the same way."
_INPUTS = (
    "An example for each argument: a tensor's type such as 'float32[4, 8]', or a Python literal, "
    "with NAME= before it for a keyword. Or one package.module:name that gives them all."
)
_TENSOR = re.compile(r"(\w*)\[([\d,\s]*)\]")
_KEYWORD = re.compile(r"(?:([^\W\d]\w*)=)?(.*)", re.DOTALL)


def command(
    before: Annotated[str, typer.Argument(metavar="BEFORE", help=_BEFORE)],
    after: Annotated[str, typer.Argument(metavar="AFTER", help=_AFTER)],
    inputs: Annotated[list[str], typer.Argument(metavar="INPUT...", help=_INPUTS)],
    name: Annotated[str | None, typer.Option("--name", metavar="NAME", help="Of the rule.")] = None,
    imports: Imports = None,
) -> None:
    """Print a rule that is traced from two Python functions."""
    # What the functions print must not end up in the rule's file.
    with contextlib.redirect_stdout(sys.stderr):
        import_all(imports)
        from rewrite.frontends.io import sources
        from rewrite.tools.draft.drafting import drafted
        from rewrite.tools.draft.functions import DraftError, Pair

        with output.failing(None):
            functions = sources.find(before), sources.find(after)
            args, kwargs = _examples(inputs)
        try:
            pair = Pair(*functions, args, kwargs)
        except (TypeError, DraftError) as error:
            fail(str(error))
        try:
            with progress("drafting and verifying"):
                found = drafted(pair, name)
        except DraftError as error:
            fail(str(error))
    output.print_rules(found.text)
    if found.fault:
        typer.echo(f"warning: {found.fault}", err=True)
        raise typer.Exit(1)


def _examples(texts: list[str]) -> tuple[Any, dict[str, Any]]:
    import torch

    from rewrite.frontends.io import sources

    if len(texts) == 1 and re.fullmatch(r"[\w./]+:[\w.]+", texts[0]):
        found = sources.find(texts[0])
        return sources.called(found, texts[0]) if callable(found) else found, {}
    args, kwargs, random = [], {}, torch.Generator().manual_seed(0)
    for text in texts:
        keyword, value = _KEYWORD.findall(text)[0]
        if keyword:
            kwargs[keyword] = _example(value, random)
        else:
            args.append(_example(value, random))
    return args, kwargs


def _example(text: str, random: Any) -> Any:
    import torch

    from rewrite.compiler.builtins.constants import DTYPES

    if (tensor := _TENSOR.fullmatch(text)) and tensor[1]:
        if (dtype := DTYPES.get(tensor[1])) is None:
            fail(f"no dtype `{tensor[1]}`; {did_you_mean(tensor[1], DTYPES, 'try float32')}")
        shape = list(map(int, re.findall(r"\d+", tensor[2])))
        try:
            values = torch.randn(shape, generator=random)
            return (values if dtype.is_floating_point or dtype.is_complex else values > 0).to(dtype)
        except (RuntimeError, TypeError):
            fail(f"cannot make a tensor of {text}")
    if text in DTYPES:
        return DTYPES[text]
    with contextlib.suppress(ValueError, SyntaxError, TypeError):
        return ast.literal_eval(text)
    with contextlib.suppress(ValueError):
        return float(text)  # inf and nan
    fail(f"`{text}` is not an example; write a tensor's type as in 'float32[4, 8]', or a number")
