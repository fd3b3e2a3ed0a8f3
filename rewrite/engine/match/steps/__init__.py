"""The steps of a search, for each kind of term. Each class here adds to the one before it."""
