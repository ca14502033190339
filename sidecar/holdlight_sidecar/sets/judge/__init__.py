"""The grader that asks a model."""
