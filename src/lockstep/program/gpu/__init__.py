"""Programs of Triton launches and library calls, replayed as CUDA graphs."""
