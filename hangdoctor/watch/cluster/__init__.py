"""Watches a job with several nodes: one supervisor leads, and the others follow."""
