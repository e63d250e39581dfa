"""What surrounds the findings in a report: gaps, notes, the ranks' stacks and calls, and how the job ended."""
