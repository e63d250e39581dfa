"""Find the call, the rank and the line behind a hung torch.distributed job."""
