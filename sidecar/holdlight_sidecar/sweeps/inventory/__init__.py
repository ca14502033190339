"""The rules in winning prompts: which the winners share, and which game the grader."""
