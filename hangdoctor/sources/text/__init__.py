"""Text -> log events: consoles, NCCL logs, RAS reports and stack dumps, however damaged.

`prefilter` picks the lines near a known phrase, `lines` takes their prefixes off, and `console` hands each to a parser.
A new message of torch, Gloo or NCCL goes into `c10d`, unless it is about a timeout (`watchdog`), a worker's end
(`launchers`), or is an `NCCL INFO` line (`nccl`).
"""
