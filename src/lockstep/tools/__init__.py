"""The commands that test the compiler on a model: `converge`, `bench` and `verify`. They use only its results."""
