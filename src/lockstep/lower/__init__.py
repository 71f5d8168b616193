"""Lowering: turns a trace into a graph by running it on stand-in tensors."""
