"""Paired comparison, power and the hold rule: arrays in, values out, no I/O."""

# The name of all sets together. It is here so that viewers can have it without importing SciPy.
POOLED = "*"
