"""Vector kernels for processors, built at run time with llvmlite.

`values`, `builder`, `machine`, `targets` and `threads` are the means; `functions` and `tile` are
shared pieces; each other module is a kernel with its launcher.
"""
