"""Follows a run from its beginning to its end: where it is, whether it still moves, and how it ends."""
