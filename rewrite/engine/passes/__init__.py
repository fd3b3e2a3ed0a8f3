"""Whole-graph passes that run after the rules."""
