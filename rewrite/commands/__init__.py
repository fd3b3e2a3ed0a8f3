"""One module per subcommand. Each has a `command`, and imports torch only inside it."""
