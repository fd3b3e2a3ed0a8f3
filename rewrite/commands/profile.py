"""`rewrite profile`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Annotated

import typer

from rewrite.commands.common import output
from rewrite.commands.common.options import Freeze, Imports, Model, Params, Rules, Then
from rewrite.commands.common.progress import progress
from rewrite.commands.common.rule_files import fail, import_all, load_rules
from rewrite.diagnostics import RuleError


def command(
    source: Model,
    rules: Rules = None,
    then: Then = None,
    imports: Imports = None,
    params: Params = None,
    freeze: Freeze = False,
    repeats: Annotated[int, typer.Option(min=1, metavar="N", help="Time N calls each way.")] = 10,
    svg: Annotated[Path | None, typer.Option(metavar="FILE", help="Draw it as a chart.")] = None,
) -> None:
    """Show where a model's time goes before and after `accelerate`, and why it is not faster."""
    if svg and os.path.exists(svg) and os.path.exists(source) and svg.samefile(source):
        fail(f"--svg would overwrite the model, {source}")
    import_all(imports)
    from rewrite.frontends.io.sources import load_call
    from rewrite.frontends.profile.profiling import profile
    from rewrite.values import described

    with output.failing(None), progress(f"loading {source}"):
        model, args, kwargs = load_call(source)
    chosen, files = load_rules(rules, then, params)
    if svg:
        output.spare_inputs("--svg", svg, source, files)
    # As `accelerate` does by default, which then rewrites repeated layers only once.
    own = chosen if rules or then or params else None
    try:
        with progress("profiling"):
            result = profile(model, *args, rules=own, freeze=freeze, repeats=repeats, **kwargs)
    except RuleError:
        raise
    except Exception as error:
        fail(f"{source} cannot be profiled: {described(error)}")
    typer.echo(str(result))
    if svg:
        output.write(svg, result.svg().encode())
