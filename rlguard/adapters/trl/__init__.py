"""The adapters and the guards for what TRL adds to transformers' Trainer, and for copies of its trainers."""

from rlguard.adapters.torch._channel import CHANNEL
from rlguard.adapters.transformers._origin import original_of
from rlguard.patch.host import Copies, Host

HOST = Host(CHANNEL, Copies("transformers.trainer:Trainer", original_of))
