"""The disk cache of fused programs, which makes a restart quick. `lockstep.store` holds the bytes."""
