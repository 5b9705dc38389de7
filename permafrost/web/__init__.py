"""Internal. The layer that does I/O: listeners, the relay, local routes, metrics and logs."""
