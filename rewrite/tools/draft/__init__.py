"""`rewrite.draft`: a rule from two functions, which are traced and then generalised."""
