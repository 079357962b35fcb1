"""These rules ask whether the model really changes."""
