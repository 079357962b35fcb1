"""This adapter reads ms-swift's GRPO, which scores with code of its own. The transformers layer has all the rest."""

from rlguard.adapters.torch._channel import CHANNEL
from rlguard.patch.host import Host

HOST = Host(CHANNEL)
