"""Reads the job's source code, to say which statement decided where a rank went."""
