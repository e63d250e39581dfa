"""Runs inside the job: Python 3.7, standard library and relative imports only."""
