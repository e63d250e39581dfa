"""Flight Recorder dumps -> tracks."""
