"""This layer watches the optimizer step of DeepSpeed's engine."""

from rlguard.adapters.torch._channel import CHANNEL
from rlguard.patch.host import Host

HOST = Host(CHANNEL)
