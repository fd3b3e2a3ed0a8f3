"""`rewrite.profile`: measuring a model before and after `accelerate`."""
