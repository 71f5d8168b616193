"""Generates LLVM IR for the CPU, with explicit vectors of the host's width."""
