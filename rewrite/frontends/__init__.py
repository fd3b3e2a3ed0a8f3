"""Ways into the engine: torch.export, torch.compile and Inductor."""
