"""Explains where and why ranks went different ways."""
