"""This layer watches every transformers.Trainer, and reads models and tokenizers."""

from rlguard.adapters.torch._channel import CHANNEL
from rlguard.patch.host import Host

HOST = Host(CHANNEL)
