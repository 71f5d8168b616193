"""A Python interpreter whose whole state is data, so that it can stop and resume anywhere. It needs no torch."""
