"""Every use of PyTorch's private API, each behind a plain name. No other package makes one."""
