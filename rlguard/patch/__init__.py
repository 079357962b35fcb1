"""This package watches imports, wraps functions and contains the errors of guards. It knows no framework."""
