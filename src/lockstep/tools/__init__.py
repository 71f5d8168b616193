"""The commands: `converge` and `bench` test the compiler on a model, and `cache` manages its files."""
