"""Frozen data that the layers hand to each other. `None` always means "not known"."""
