"""Taking, checking and keeping the weights of checkpoints."""
