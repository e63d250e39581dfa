"""Reads the health of this node's GPUs and InfiniBand ports.

A call into a sick driver may never return, and no signal ends it. So only a child process makes such calls:
`monitor.py` is the supervisor's side, and the other files run in the child.
"""
