"""Export a model, and record what its Python reads and writes, which the graph does not show."""
