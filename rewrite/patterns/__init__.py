"""The built-in rule files, and the loader for them and for users' files."""
