"""What changed in a run's rollouts, what the reward pays for, and what it costs: tables in, findings out."""
