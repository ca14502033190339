"""A small GRPO trainer that reports to Holdlight through the public client."""
