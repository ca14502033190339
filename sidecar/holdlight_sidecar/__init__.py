"""The Holdlight sidecar: frozen set, event log, reads and verdicts."""
