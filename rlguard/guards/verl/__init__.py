"""Guards for verl."""
