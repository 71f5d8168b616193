"""The memory plan: where each value lives while a program runs."""
