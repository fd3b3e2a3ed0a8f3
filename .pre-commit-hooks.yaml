- id: rewrite-fmt
  name: rewrite fmt
  description: Format rule files.
  entry: rewrite fmt
  language: python
  files: \.rules$
- id: rewrite-lint
  name: rewrite lint
  description: Report the faults of rule files.
  entry: rewrite lint
  language: python
  files: \.rules$
  # One process sees every file, so that it can find duplicates and conflicts among them.
  require_serial: true
