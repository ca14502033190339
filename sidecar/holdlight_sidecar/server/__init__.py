"""The gRPC services, the metrics, and the wiring of a sidecar."""
