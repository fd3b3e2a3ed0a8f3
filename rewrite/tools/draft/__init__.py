"""From graphs to rule text: `show` prints a part of a model, and `draft` two functions."""
