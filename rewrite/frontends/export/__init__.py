"""Trace a model with `torch.export`, and rewrite the exported program."""
