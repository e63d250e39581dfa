"""Owns processes and the clock, and concludes nothing."""
