"""These rules ask whether the run starts, goes on and ends properly."""
