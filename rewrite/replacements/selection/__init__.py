"""How one call of a fused operator finds its kernel."""
