"""Owns what is derived from weights: packed copies, shared constants, and fingerprints."""
