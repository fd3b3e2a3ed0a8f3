"""Attention: in tiles for many queries, and row by row for a decoding step."""
