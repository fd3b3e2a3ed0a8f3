"""What `cpu_kernels.py` compares the kernels with."""
