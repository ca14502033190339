"""Engines as Ray actors. Only `driver` and `link` import Ray, in a child process of the sidecar."""
