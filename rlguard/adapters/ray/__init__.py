"""This layer carries the settings and the notes between Ray's processes."""
