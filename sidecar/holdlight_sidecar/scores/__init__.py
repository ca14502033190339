"""Score tables and the logs of evaluation harnesses, read into one type."""
