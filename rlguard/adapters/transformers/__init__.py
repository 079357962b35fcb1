"""This layer watches every transformers.Trainer, and reads models and tokenizers."""
