"""Evidence of a job with several nodes: their run folders, excerpts of them, and digests of those."""
