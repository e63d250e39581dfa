"""Text -> log events: consoles, NCCL logs, RAS reports and stack dumps, however damaged.

`console` drives it all. `prefilter` picks the lines near a known phrase, `lines` takes their prefixes off, and
`line_reader` hands each to a parser. `block_reader` and `forms` only spare it work on lines that repeat.

A new message of torch, Gloo or NCCL goes into `c10d`, unless it is about a timeout (`watchdog`), a worker's end
(`launchers`), or is an `NCCL INFO` line (`nccl`). Schedulers and shells are in `outside`, the job's steps in
`job_output`, errors that are no exception in `error_lines`, and a node's own logs in `kernel` and `nvidia_smi`.
"""
