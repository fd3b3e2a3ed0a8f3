"""A pattern-matcher rewrite engine for PyTorch graphs."""
