"""The first home of `rewrite.record_kernels`, and of what goes with it."""

from rewrite.replacements.runtime.records import (
    KernelCall,
    KernelError,
    KernelWarning,
    record_kernels,
)

__all__ = ["KernelCall", "KernelError", "KernelWarning", "record_kernels"]
