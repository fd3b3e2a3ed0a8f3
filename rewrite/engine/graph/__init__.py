"""What is known about one graph, and calls that are built beside it."""
