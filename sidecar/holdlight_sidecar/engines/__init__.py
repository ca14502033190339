"""Inference engines. They run in a child process, which alone imports torch."""
