"""`lockstep converge`: does compiled training follow eager training, step after step?"""
