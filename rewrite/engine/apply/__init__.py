"""From a match to a changed graph: build the replacement, check it, and splice it in."""
