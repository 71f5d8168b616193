"""Reads the examples that `lockstep converge` trains on."""
