"""Paths -> streams of bytes: folders, globs, archives and compression."""
