"""Paired comparison, power and the hold rule: arrays in, values out, no I/O."""
