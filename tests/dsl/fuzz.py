"""Feed damaged rule files to the parser, formatter, compiler and static checks.

Nothing but a `RuleError` may come out. For a long run: python -m tests.dsl.fuzz SECONDS
"""

import contextlib
import itertools
import random
import re
import sys
import time
import traceback
from pathlib import Path

import rewrite
from examples.passes import ports  # noqa: F401  (registers the operators that the passes call)
from rewrite.dsl import source
from rewrite.dsl.formatter import format_source
from rewrite.dsl.parser import comments, parse_source
from rewrite.dsl.recovery import parse_leniently
from rewrite.ops import schemas
from rewrite.patterns import loader
from rewrite.tools.lint.checks import conditions, structure, unused
from tests.dsl.printing import print_file

PASSES = sorted((Path(__file__).parents[2] / "examples" / "passes").glob("*.rules"))
FILES = [*loader.library_files(), Path(__file__).with_name("small.rules"), *PASSES]
ITEMS = [item for file in FILES for item in file.read_text().split("\n\n")]
TOKEN = re.compile(r'"[^"\n]*"|[\w.]*\d\w*|\w+|\*\*|[=!<>]=|->|\.\.\.|\s+|.')
ODD = [
    *("\0", "\t", "\f", "\r", "\x1b", "\x85", "\u2028", "\ufeff", "\u201c", "é", "\\", "#", '"""'),
    *("1e999", "9" * 30, "-0.0", "00", "[]", "()", "_", "...", "*", "\n", "\n    ", " # note\n"),
    *("None", "nan", "fold", "about", "torch", "aten", "fused", "__class__", "name", "maybe "),
]
WORDS = sorted({token for item in ITEMS for token in TOKEN.findall(item)}) + ODD
NAMES = [word for word in WORDS if word.isidentifier()]
OPERATORS = sorted(schemas.names_in("aten"))
PATTERNS = {name for module in loader.library() for name in module.patterns}


def damaged(rng):
    tokens = TOKEN.findall("\n\n".join(rng.sample(ITEMS, rng.choice((1, 1, 2)))) + "\n")
    for _ in range(rng.choice((1, 1, 2, 4))):
        at, other = rng.randrange(len(tokens)), rng.randrange(len(tokens))
        names = [at for at, token in enumerate(tokens) if token.isidentifier()] or [at]
        how = rng.randrange(9)
        if how == 0:
            tokens[at] = rng.choice(WORDS)
        elif how == 1:
            tokens.insert(at, rng.choice(ODD))
        elif how == 2:
            tokens[at] = ""
        elif how == 3:
            tokens[at:at] = tokens[other : other + rng.randrange(12)]
        elif how == 4:
            tokens[rng.choice(names)] = tokens[rng.choice(names)]
        elif how == 5:
            tokens[rng.choice(names)] = rng.choice(NAMES + ODD)
        elif how == 6:
            tokens[rng.choice(names)] = expression(rng, [tokens[at] for at in names], 2)
        elif how == 7:
            tokens[rng.choice(names)] = rng.choice(OPERATORS)
        else:
            tokens.insert(at, rng.choice((" ", "\n", "  # note\n", "\n\n  # note\n")))
    text = "".join(tokens)
    defined = set(re.findall(r"pattern (\w+)", text))
    needed = sorted(PATTERNS.intersection(re.findall(r"\w+", text)) - defined)
    return f"from builtin import {', '.join(needed)}\n" * bool(needed) + text


def expression(rng, names, depth):
    if not depth:
        return rng.choice([*names[-20:], "0", "1", "-1", "2.5", "None", "True", '"a"', "_", "[]"])
    a, b, c = (expression(rng, names, rng.randrange(depth)) for _ in range(3))
    sign = rng.choice(("+", "-", "*", "/", "//", "%", "**", "@", "<", "==", "in", "is", "and"))
    call = rng.choice(rng.choice((OPERATORS, NAMES)))
    forms = (f"({a} {sign} {b})", f"{call}({a})", f"{call}({a}, {b})", f"{call}({a}, {b}, {c})")
    forms += (f"[{a}, *{b}]", f"{a}[{b}]", f"({a} if {b} else {c})", f"(not {a})", f"({a}).shape")
    return rng.choice(forms)


def check(text):
    """Whether the text loads. A fault that is not a `RuleError` is raised."""
    read = source.from_text(text, "fuzz.rules")
    tree, faults, _ = parse_leniently(read)
    module = loader.Loader().analyse(read, Path(__file__).parent, 20)
    found = [*module.faults, *unused.unused_names(module)]
    for pattern in module.patterns.values():
        found += structure.left_recursion(pattern)
    for rule in module.rules:
        found += [*conditions.never_true(rule.requires), *structure.unfrozen_folds(rule)]
    assert all(f"[{finding.code}]" in str(finding) for finding in found)
    if not faults:
        assert parse_source(source.from_text(print_file(tree), "printed")) == tree
        formatted = source.from_text(format_source(read), "formatted")
        assert parse_source(formatted) == tree
        assert format_source(formatted) == formatted.text
        assert notes(formatted) == notes(read)
    with contextlib.suppress(rewrite.RuleError):
        rewrite.RuleSet(module.rules)
    return not (faults or module.faults)


def notes(text):
    return [comment.rstrip() for comment in comments(text).values()]


def main(seconds):
    end, crashes, loaded = time.monotonic() + seconds, {}, 0
    for seed in itertools.count():
        text = damaged(random.Random(seed))
        try:
            loaded += check(text)
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            if crashes.setdefault((frame.filename, frame.lineno), seed) == seed:
                print(f"seed {seed}: {text!r}\n{traceback.format_exc(-3)}", flush=True)
        if time.monotonic() > end:
            print(f"{seed + 1} files, {loaded} loaded, {len(crashes)} kinds of crash")
            return bool(crashes)


if __name__ == "__main__":
    sys.exit(main(float(sys.argv[1])))
