"""This layer watches optimizers and weights, and reaches the other ranks."""
