"""These rules ask whether the rewards carry a signal."""
