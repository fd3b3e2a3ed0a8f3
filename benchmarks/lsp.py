"""How long the language server takes to answer, on the largest built-in file.

    python benchmarks/lsp.py [--runs 20]

A client times each request over stdio, by the wall clock. Each but a rename follows a new edit at
once, and finds nothing ready. The exit status is 1 if any answer takes 200 ms or more.
"""

from __future__ import annotations

import argparse
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import timing

sys.path.insert(0, str(Path(__file__).parent.parent))  # the client is that of the tests

from rewrite.patterns.loader import library_files
from tests.tools.lsp.editor import Editor

LIMIT = 0.2
# In the largest rule, which is then parsed again. Each edit also moves every line.
EDITED = "require holds(W, T)"


def measure(root: Path, runs: int) -> dict[str, list[float]]:
    # A copy, because the server refuses to rename in the library.
    copies = [Path(shutil.copy(path, root)) for path in library_files()]
    largest = max(copies, key=lambda path: path.stat().st_size)
    uri, text = largest.as_uri(), largest.read_text("utf-8")
    assert EDITED in text
    print(f"{largest.name}: {text.count(chr(10))} lines")
    started = time.perf_counter()
    editor = Editor(root)
    print(f"start-up: {time.perf_counter() - started:.1f} s")

    def opening(text: str) -> float:
        started = time.perf_counter()
        editor.diagnostics(editor.put(uri, text))
        seconds = time.perf_counter() - started
        editor.close(uri)
        return seconds

    seconds = {"opening": [opening(text) for _ in range(runs)]}
    # The server keeps the library's items parsed. With these spaces it knows none of them.
    unseen = statistics.median(opening(text.replace("\n", " \n")) for _ in range(runs))
    print(f"opening another file of that size: {1e3 * unseen:.0f} ms")
    editor.diagnostics(editor.put(uri, text))

    def fix() -> object:
        return editor.actions(uri, editor.diagnostics(uri)[0])

    # What is typed after `require`, and what is then asked.
    jobs: dict[str, tuple[str, Callable[[], object]]] = {
        "diagnostics": ("L > 0 and", lambda: editor.diagnostics(uri) is not None),
        "diagnostics, half-written": ("holds(", lambda: editor.diagnostics(uri)),
        "completion": ("L > 0 and", lambda: editor.complete(uri, "values: T[*V, S, F] = |").items),
        "hover": ("L > 0 and", lambda: editor.hover(uri, "o = fused.atten|tion")),
        "definition": ("L > 0 and", lambda: editor.definition(uri, "scaled(upc|ast(q")),
        "references": ("L > 0 and", lambda: editor.references(uri, "pattern mas|ked")),
        "diagnostics, then a quick fix": ("hodls(W, T) and", fix),
        "formatting": (" L>0 and", lambda: editor.format(uri)),
    }
    seconds |= {name: [] for name in [*jobs, "rename"]}
    for run in range(runs):
        for at, (name, (typed, ask)) in enumerate(jobs.items()):
            changed = text.replace(EDITED, f"require {run}.{at} < 1e9 and {typed} holds(W, T)")
            started = time.perf_counter()
            editor.put(uri, "\n" * (at + 1) + changed)
            assert ask(), name
            seconds[name].append(time.perf_counter() - started)
            editor.diagnostics(uri)
        # Nobody types a new name before the diagnostics of their last edit have come.
        started = time.perf_counter()
        assert editor.rename(uri, "pattern mas|ked", f"hidden{run}").document_changes
        seconds["rename"].append(time.perf_counter() - started)
    editor.quit()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20)
    runs = parser.parse_args().runs
    print(timing.describe(timing.machine()))
    with tempfile.TemporaryDirectory() as folder:
        seconds = measure(Path(folder), runs)
    print(f"{'ms':<32}{'median':>8}{'worst':>8}")
    for name, times in seconds.items():
        print(f"{name:<32}{1e3 * statistics.median(times):8.0f}{1e3 * max(times):8.0f}")
    sys.exit(max(map(max, seconds.values())) >= LIMIT)


if __name__ == "__main__":
    main()
