"""Write the calls of a graph as rule text, for `show` and `draft`."""
