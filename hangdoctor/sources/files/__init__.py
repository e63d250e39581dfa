"""Paths -> streams of bytes: folders, globs, archives, compression and encodings."""
