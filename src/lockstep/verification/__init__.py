"""`lockstep.verify`: one call of a step, eager against compiled, with everything put back afterwards."""
