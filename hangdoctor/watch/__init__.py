"""The live loop over a job: it reads the logs, takes stacks when ranks wait, and reports or stops the job."""
