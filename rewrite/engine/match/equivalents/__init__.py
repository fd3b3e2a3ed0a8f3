"""Other ways to read a value: with its axes in another order, other brackets, or another formula.

A reading is a call that is not in the graph, and gives the same as the value but for rounding. The
graph itself never changes for one.
"""
