"""`rewrite show`: a model's graph as the `match` of a rule."""
