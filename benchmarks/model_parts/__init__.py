"""The jobs, measurements and reports of `models.py`."""
