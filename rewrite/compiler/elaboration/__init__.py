"""Turn each part of a syntax tree into terms, with its names resolved and its types checked."""
