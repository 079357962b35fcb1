"""This layer watches optimizers and weights, and reaches the other ranks."""

from rlguard.adapters.torch._channel import CHANNEL
from rlguard.patch.host import Host

HOST = Host(CHANNEL)
