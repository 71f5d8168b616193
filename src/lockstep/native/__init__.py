"""Tools for writing LLVM IR and running it in this process. They know nothing of graphs."""
