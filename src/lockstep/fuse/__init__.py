"""Fusion: groups loops into kernels, in an order that has a commit point."""
