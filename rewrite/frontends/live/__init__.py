"""The module that `optimize` returns. It follows its model, and calls kernels directly."""
