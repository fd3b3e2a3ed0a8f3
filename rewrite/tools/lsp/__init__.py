"""A language server for rule files, over the analysis and the checks of `lint`."""
