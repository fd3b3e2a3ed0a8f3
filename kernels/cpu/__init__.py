"""Vector kernels for processors, built at run time with llvmlite.

They are written with `jit`. `attention`, `conv`, `linear`, `norms` and `rotary` each have a
`prepare` for the back end to call, and the other modules are their parts.
"""
