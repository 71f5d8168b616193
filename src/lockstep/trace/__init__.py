"""The trace: the torch calls that capture recorded, in order."""
