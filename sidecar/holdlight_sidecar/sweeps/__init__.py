"""Across seeds: does the gain reproduce, what do the winners agree on, and which one ships."""
