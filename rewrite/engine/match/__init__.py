"""Find the ways in which a rule matches at a node."""
