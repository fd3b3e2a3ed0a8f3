"""Programs that a rule should match, made from the rule's text alone."""
