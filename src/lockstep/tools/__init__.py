"""The commands: `converge`, `bench` and `verify` test the compiler on a model, and `cache` manages its files."""
