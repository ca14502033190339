"""The checks that `holdlight check` makes before a long run."""
