"""`lockstep bench`: speed, start-up, memory and accuracy of each runner on each model."""
