"""Pairs the ranks' recorded calls as they arrive, and drops those that agree."""
