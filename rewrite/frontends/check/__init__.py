"""The first-use check: a new graph runs beside the traced one, and a wrong step is left out."""
