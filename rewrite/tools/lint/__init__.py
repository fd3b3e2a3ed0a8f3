"""Findings about rule files."""
