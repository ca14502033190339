"""The frozen set: its cases, its graders and its overlap with training prompts."""
