"""Rule text to syntax tree and back. Nothing here imports torch."""
