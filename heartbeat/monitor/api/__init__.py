"""Private: what a monitor serves to programs: gRPC, health checks and metrics."""
