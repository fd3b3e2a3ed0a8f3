"""Every use of PyTorch's private API, each behind a plain name. No other package makes one."""

# Importing torch registers the fused operators, which must not meet a half-imported module here.
import torch  # noqa: F401
