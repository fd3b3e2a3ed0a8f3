"""Read the calls into which PyTorch has decomposed an operator as one call of that operator.

`origins` tells which nodes may belong together, and `guesses` what the arguments may have been.
Both only make suggestions. `check` decomposes a suggested call, and compares it with the graph.
"""
