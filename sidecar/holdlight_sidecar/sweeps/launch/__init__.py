"""Running a trainer once for each seed of a sweep."""
