"""Text -> statements: consoles, NCCL logs, RAS reports and stack dumps, however damaged."""
