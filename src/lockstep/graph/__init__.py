"""The graph: ATen calls on immutable buffers, with no mutation, no view operators and no autograd."""
