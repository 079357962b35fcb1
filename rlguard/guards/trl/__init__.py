"""Guards for TRL, and for the parts of transformers that TRL calls."""
