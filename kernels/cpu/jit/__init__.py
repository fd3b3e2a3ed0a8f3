"""A thin layer over llvmlite in which kernels are written, compiled and launched."""
