"""`linear` with a weight of codes. It is never held as floats, beyond one panel in the cache."""
