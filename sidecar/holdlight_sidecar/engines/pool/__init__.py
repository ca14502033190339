"""Engines as Ray actors. Only `driver` and `cluster` import Ray, in a child process of the sidecar."""
