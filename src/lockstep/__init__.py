"""Lockstep compiles a whole PyTorch training step into one native program."""
