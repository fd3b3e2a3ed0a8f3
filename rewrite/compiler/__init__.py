"""Syntax tree to checked rules, their canonical text, and sets of rules."""
