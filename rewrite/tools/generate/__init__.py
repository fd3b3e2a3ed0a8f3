"""Small programs that a rule matches, for `verify` and `lint` to run it on."""
