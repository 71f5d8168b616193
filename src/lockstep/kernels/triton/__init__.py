"""Writes kernels and dropout masks as Triton source, and builds that for a GPU or for Triton's interpreter."""
