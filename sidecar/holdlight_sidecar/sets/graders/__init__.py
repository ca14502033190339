"""What runs inside a grader's worker process."""
