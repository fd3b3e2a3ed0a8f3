"""What `rewrite.profile` returns: its tables, and their chart."""
