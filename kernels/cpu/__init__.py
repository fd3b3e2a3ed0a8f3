"""Vector kernels for processors, built at run time with llvmlite.

They are written with `jit`. A module for an operator has a `launch`, which declares to a planner
what a call does. The other modules are their parts.
"""
