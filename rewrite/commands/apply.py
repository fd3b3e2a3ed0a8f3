"""`rewrite apply`."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer

from rewrite.commands.common import options
from rewrite.commands.common.output import check_place, failing, replacing, spare_inputs
from rewrite.commands.common.progress import progress
from rewrite.commands.common.rule_files import fail, import_all, load_rules
from rewrite.diagnostics import printable

if TYPE_CHECKING:
    from torch.export import ExportedProgram

_PORTABLE = "Write only PyTorch's own operators, so that the file loads without this package."
_CHECK = "Compare the outputs on the example inputs before writing."


def command(
    source: options.Model,
    output: Annotated[Path, typer.Option("--output", "-o", help="The .pt2 file to write.")],
    rules: options.Rules = None,
    then: options.Then = None,
    imports: options.Imports = None,
    params: options.Params = None,
    freeze: options.Freeze = False,
    portable: Annotated[bool, typer.Option("--portable", help=_PORTABLE)] = False,
    check: Annotated[bool, typer.Option(help=_CHECK)] = True,
    tolerance: options.Tolerance = None,
    stop_after: options.StopAfter = None,
    skip: options.Skip = None,
) -> None:
    """Rewrite a model, check it, and save it as an exported program."""
    import_all(imports)
    from rewrite.frontends.export import programs
    from rewrite.frontends.export.portable import in_standard_operators
    from rewrite.frontends.io import archive, sources

    with failing(output):
        check_place(output)
        with progress(f"loading {source}"):
            program = sources.load_source(source)
        if others := ", ".join(archive.other_models(source)):
            if output.exists() and output.samefile(source):
                fail(f"{source} also holds {others}, which would be lost; write to another file")
            typer.echo(printable(f"warning: {output} will not hold {others}"), err=True)
        if check and program.example_inputs is None:
            fail(f"{source} has no example inputs to check on; pass --no-check")
        # After the model, which may register operators.
        chosen, files = load_rules(rules, then, params, stop_after, skip)
        spare_inputs("--output", output, source, files)
        with progress("rewriting") as say:
            rewritten, report = programs.rewrite_program(program, chosen, freeze, _counter(say))
            rewritten = in_standard_operators(rewritten) if portable else rewritten
        typer.echo(f"{report}\n")
        with replacing(output) as draft:
            with progress(f"saving {output}"):
                archive.save(rewritten, draft, archive.extra_files(source))
            del rewritten
            if check:
                _check(program, draft, tolerance)
    typer.echo(f"wrote {output}")


def _counter(say: Callable[[str], None]) -> Any:
    from rewrite.engine.driver import Observer

    class Counter(Observer):
        count = 0

        def before_rewrite(self, *_: Any) -> None:
            self.count += 1
            say(f"rewriting: {self.count} so far")

    return Counter()


def _check(original: ExportedProgram, draft: Path, tolerance: float | None) -> None:
    """Compare with the file itself, so that a fault in saving is found too."""
    from rewrite.frontends.check.compare import tolerance_for
    from rewrite.frontends.io import archive, examples
    from rewrite.values import first_line

    with progress("comparing the outputs"):
        example = original.example_inputs
        try:
            want = examples.observe(original, example)
        except Exception as error:
            fail(f"the original fails on its example inputs: {first_line(error)}; see --no-check")
        try:
            got = examples.observe(archive.load(draft), example)
        except Exception as error:
            _reject(f"the rewritten program fails: {first_line(error)}")
        worst = examples.largest_difference(got, want)
    allowed = tolerance_for(original.graph_module) if tolerance is None else tolerance
    if not worst.size <= allowed:
        _reject(f"{worst.where} differs by {worst.size:.1e}, and {allowed:.1e} is allowed")
    typer.echo(f"outputs agree: relative difference {worst.size:.1e}, allowed {allowed:.1e}")


def _reject(message: str) -> NoReturn:
    fail(f"{message}; nothing was written", status=1)
