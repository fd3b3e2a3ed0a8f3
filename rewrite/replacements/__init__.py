"""The fused operators. Importing this package registers them as ``torch.ops.rewrite.*``.

Their schemas are a stored format: saved programs call them, so an argument may be added at the
end, with a default, but never moved or removed.
"""

from rewrite.replacements import attention, conv, linear, no_gradient, norms, rotary

__all__ = ["attention", "conv", "linear", "no_gradient", "norms", "rotary"]
