"""Checkpoints, engines, and carrying out a read."""
