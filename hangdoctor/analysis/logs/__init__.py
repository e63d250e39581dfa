"""The analysis of evidence without a history of calls: consoles, NCCL logs, RAS answers, stacks and dumps."""
