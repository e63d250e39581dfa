"""The numbers of this release."""

__version__ = "0.1.0"
RECORDING_FORMAT = 2  # the probe, which imports nothing of ours, has it as `wire.VERSION`
