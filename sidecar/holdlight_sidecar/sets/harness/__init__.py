"""Sets that another program reads, on the sidecar's engine: an Inspect task, or any command."""
