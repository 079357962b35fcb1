"""These rules ask whether the model is taught the right tokens."""
