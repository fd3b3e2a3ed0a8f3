"""The one owner of what is derived from weights: packed copies, shared constants, and stamps."""
