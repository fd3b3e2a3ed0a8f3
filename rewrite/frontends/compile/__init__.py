"""The `torch.compile` back end, and the pass for Inductor."""
