"""Device code. `SPEC` is the `Specialization` that a kernel's launcher has made.

A tensor that a call lacks is None, and `is None` is decided when the kernel is built. Strides are
separate arguments, since Triton specialises on each integer in a tuple.
"""
