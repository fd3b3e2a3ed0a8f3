"""From a rewritten graph to a result: lower it to a `Program`, bind sizes, and run."""
