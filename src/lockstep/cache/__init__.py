"""The disk cache of fused programs and of machine code, which makes a restart quick."""
