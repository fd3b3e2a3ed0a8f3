"""Tools for rule authors: lint, verify and explain."""
