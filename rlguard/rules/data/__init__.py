"""These rules ask whether all of the data reaches training."""
