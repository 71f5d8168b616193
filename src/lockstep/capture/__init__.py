"""Capture: runs a call in an interpreter, and records a trace, its guards and its writes."""
