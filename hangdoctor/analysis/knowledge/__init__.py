"""What we know of torch, its backends and its frameworks. It serves the analysis of recordings and that of logs."""
