import os

os.environ["LOCKSTEP_STRICT"] = "1"  # a fault inside Lockstep fails the test instead of falling back to eager
