"""Match rules on a graph, check that a rewrite is legal, splice it in, and tidy up."""
