"""`Evidence` becomes a `Diagnosis` here. Nothing in this package reads a file, a clock or the environment."""
