"""Find the rows that nothing reads, so that the fused operators can skip them.

`needs.py` says which elements of each value matter, in terms of the masks and the selections in
`sources.py`. `hints.py` adds one step, from `flags.py`, which turns those into the hints `live`.
"""
