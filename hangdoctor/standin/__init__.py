"""Stand-ins for CUDA and NCCL, on which `rehearse` runs a GPU script with real values on the CPU.

The package is copied into the run folder and loaded by the job's own Python, so it imports only the standard library
and torch, and its own modules only relatively. Nothing else in hangdoctor imports it.
"""
