"""Attaching to a trainer from outside, through the files that it writes."""
