"""Every code that `lint` can report. Codes are stable: scripts and comments name them."""

# With one of these a file does not load, so no comment can silence it.
FAULTS = (
    "ambiguous-axis",
    "bad-import",
    "duplicate-name",
    "empty-match",
    "encoding",
    "indentation",
    "misplaced",
    "syntax",
    "too-deep",
    "too-large",
    "unbound-variable",
    "undeclared-variable",
    "unknown-argument",
    "unknown-attribute",
    "unknown-decorator",
    "unknown-operator",
    "unknown-pattern",
    "unknown-type",
    "writes",
    "wrong-arity",
    "wrong-type",
)

CHECKS = (
    "conflict",
    "dtype-mismatch",
    "duplicate-rule",
    "endless-rewrite",
    "fold-not-frozen",
    "left-recursion",
    "never-true",
    "possible-typo",
    "shadowed",
    "shape-mismatch",
    "unknown-code",
    "unused-import",
    "unused-step",
    "unused-variable",
)
