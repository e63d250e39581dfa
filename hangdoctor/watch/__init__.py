"""The live loop over a job: poll, advance, ask, act."""
