"""Starting processes: a sidecar, and a trainer for each seed of a sweep."""
