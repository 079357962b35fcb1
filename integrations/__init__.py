"""Tests, demo and benchmarks on the real frameworks. Not shipped."""
