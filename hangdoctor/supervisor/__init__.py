"""Starts, samples and ends a job's processes, and copies their logs. It concludes nothing."""
