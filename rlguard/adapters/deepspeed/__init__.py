"""This layer watches the optimizer step of DeepSpeed's engine."""
